"""Bouts in NWB, read back with pynwb and with h5py, and judged by nwbinspector."""

import h5py
import numpy as np
import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.clock import write_timestamps
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset

pynwb = pytest.importorskip("pynwb")
pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")
SNIFF, REAR = "mouse1_mouse2_sniff", "mouse2_self_rear%2Fclimb"
ROWS = [[1, "mouse1", "mouse2", "sniff", 0, 10], [1, "mouse2", "self", "rear/climb", 0, 30]]
BOUTS = pd.DataFrame(ROWS, columns=BOUT_COLUMNS)


def dataset(folder, labels=None, **facts):
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 10, "video_name": "day1"} | facts
    xy = np.arange(400, dtype=np.float32).reshape(100, 2, 1, 2)
    return write_dataset(folder / "data", [Recording(row, Tracks(xy, (1, 2), ("nose",)), labels)])


def critical(path):
    inspector = pytest.importorskip("nwbinspector")
    return [*inspector.inspect_nwbfile(path, importance_threshold=inspector.Importance.CRITICAL)]


def times(path, name):
    with h5py.File(path) as file:
        table = file["intervals"][name]
        return np.column_stack([table["start_time"], table["stop_time"]]).round(6).tolist()


def test_no_fact_is_invented_and_nothing_is_critical(tmp_path):
    with pytest.warns(DataWarning, match="1970.*first frame.*species.*sex.*age"):
        (path,) = mf.export_bouts(dataset(tmp_path), BOUTS, tmp_path / "out", to="nwb")
    assert critical(path) == []  # though all bouts, and all that was watched, start together
    assert (times(path, SNIFF), times(path, REAR)) == ([[0, 1]], [[0, 3]])
    with pynwb.NWBHDF5IO(path) as io:
        file = io.read()
        assert (file.subject.species, file.subject.sex, file.subject.age) == (None, "U", "P0D/")
        assert "1970-01-01 stands in" in file.notes
        assert file.intervals[SNIFF]["source"][0] == "unknown"
    with h5py.File(path, "a") as raw:  # the inspector does find a fault that is there
        del raw["general/subject/age"]
    assert [one.check_function_name for one in critical(path)] == ["check_subject_age"]


def test_facts_timestamps_and_unscored_time(tmp_path):
    facts = {"session_start_time": "2024-03-14 09:30+01:00", "video_start_s": 60, "species": "Rat"}
    facts |= {"mouse1_sex": "male", "mouse2_sex": "F", "age_weeks": 9, "mouse1_name": "小白"}
    facts |= {"mouse1_id": "r/1", "mouse2_id": "r2", "id": "x", "description": "y", "name": "z"}
    looked = ["mouse1,mouse2,sniff", "mouse2,mouse1,sniff"]
    facts |= {"scored_frames": [[0, 20], [50, 90]], "behaviors_labeled": looked, "trial_stop_s": 5}
    videos = dataset(tmp_path, BOUTS[:1], **facts)
    stamps = np.arange(100) / 10 + 2.0 * (np.arange(100) >= 5)  # the camera stalls for 2 s
    write_timestamps(stamps, videos[0].timestamps_path)
    (path,) = mf.export_bouts(tmp_path / "data", BOUTS[:1], tmp_path / "out", to="nwb")
    assert critical(path) == []
    assert (times(path, SNIFF), times(path, "trials")) == ([[60, 63]], [[60, 65]])
    assert times(path, "mouse2_mouse1_sniff") == []
    assert times(path, "watched_mouse2_mouse1_sniff") == [[60, 64], [67, 71]]
    with pynwb.NWBHDF5IO(path) as io:
        subject = (file := io.read()).subject
        assert file.session_start_time.isoformat() == "2024-03-14T09:30:00+01:00"
        assert (subject.species, subject.sex, subject.age) == ("Rattus norvegicus", "U", "P9W")
        assert file.processing["behavior"]["animals"]["sex"][:].tolist() == ["male", "F"]
        bout = file.intervals[SNIFF].to_dataframe().iloc[0]
        assert bout[["agent", "target", "source"]].tolist() == ["小白", "mouse2", "label"]


def test_each_bout_keeps_its_source_and_confidence(tmp_path):
    bouts = BOUTS.iloc[[0, 0, 0]].assign(start_frame=[10, 0, 10], stop_frame=[20, 10, 25])
    bouts = bouts.assign(source=["model", "label", "model"], confidence=[0.5, np.nan, 0.75])
    (path,) = mf.export_bouts(dataset(tmp_path), bouts, tmp_path / "out", to="nwb")
    assert times(path, SNIFF) == [[0, 1], [1, 2.5]]
    with h5py.File(path) as file:
        assert file[f"intervals/{SNIFF}/source"].asstr()[:].tolist() == ["label", "model"]
        np.testing.assert_equal(file[f"intervals/{SNIFF}/confidence"][:], [np.nan, 0.75])


def test_rules_on_simulated_mice(tmp_path):
    videos = mf.simulate_dataset(tmp_path, videos_per_lab=1, test_videos_per_lab=0, seconds=10)
    found = mf.measure(videos := videos.subset([videos[0].video_id]), progress=False)
    (path,) = mf.export_bouts(videos, found.bouts, tmp_path / "out", to="nwb")
    assert critical(path) == []
    with pynwb.NWBHDF5IO(path) as io:
        file = io.read()
        assert (file.data_collection, file.subject.age) == (found.methods, "P8W/P12W")
        assert "simulated" in file.subject.description
        own = (table for name, table in file.intervals.items() if name.startswith("mouse"))
        starts = sorted(time for table in own for time in table["start_time"][:])
    assert starts
    assert starts == pytest.approx(sorted(found.bouts["start_s"]), abs=1e-4)


def test_the_labels_of_rats(shared, tmp_path):
    videos = mf.load_dataset(shared / "data" / "rats", "train").subset([1])
    (path,) = mf.export_bouts(videos, labels := videos.bouts(), tmp_path, to="nwb")
    assert critical(path) == []
    social = labels.query("action == 'social'")[["start_frame", "stop_frame"]].to_numpy() / 30
    np.testing.assert_allclose(times(path, "mouse1_mouse2_social"), np.sort(social, 0), atol=1e-5)
    assert times(path, "watched_mouse1_mouse2_social") == [[17.833333, 417.833333]]


@pytest.mark.parametrize(
    "fact",
    [
        {"session_start_time": "03/04/24"},
        {"session_start_time": "2999-01-01"},
        {"video_start_s": "x"},
    ],
)
def test_an_unclear_time_is_refused(tmp_path, fact):
    with pytest.raises(DataError, match=f"{next(iter(fact))} of day1"):
        mf.export_bouts(dataset(tmp_path, **fact), BOUTS, tmp_path / "out", to="nwb")
    assert not [*tmp_path.rglob("*.nwb")]


def test_a_file_with_recordings_is_never_replaced(tmp_path):
    given = dataset(tmp_path), BOUTS, tmp_path / "out"
    mf.export_bouts(*given, to="nwb")
    with pytest.raises(DataError, match="--overwrite"):
        mf.export_bouts(*given, to="nwb")
    (path,) = mf.export_bouts(*given, to="nwb", overwrite=True)
    with pynwb.NWBHDF5IO(path, "a") as io:
        file = io.read()
        file.add_acquisition(pynwb.TimeSeries(name="dff", data=[1.0, 2.0], unit="%", rate=1.0))
        io.write(file)
    with pytest.raises(DataError, match="not an earlier export"):
        mf.export_bouts(*given, to="nwb", overwrite=True)
