"""The kernel's half of `mf.view`. The browser's half is in test_notebook_browser.py."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import mouse_feats as mf
from mouse_feats.bench.view import _recordings
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.video.encode import write_video

pytest.importorskip("anywidget", reason="needs the `notebook` extra")
TRACKS = mf.Tracks(np.full((60, 1, 1, 2), 5, np.float32), (1,), ("nose",))


@pytest.fixture
def videos(tmp_path):
    """Video 1 has a film whose stripes are the bits of each frame's number; that of 2 is gone."""
    bits = 255 * np.unpackbits(np.arange(60, dtype=np.uint8)[:, None], axis=1).repeat(8, axis=1)
    write_video(np.broadcast_to(bits[:, None, :, None], (60, 64, 64, 3)), tmp_path / "1.mp4", 30)
    row = {"lab_id": "A", "frames_per_second": 30, "simulated": True}
    rows = [row | {"video_id": k, "video_path": f"{k}.mp4"} for k in (1, 2)]
    return write_dataset(tmp_path, [Recording(row, TRACKS) for row in rows])


def ask(player, **request):
    """The last message that `player` sends when a browser makes this request, and its buffers."""
    sent = []
    player.send = lambda message, buffers=None: sent.append((message, buffers))
    player._receive(None, {"id": 1, **request}, [])
    return sent[-1]


def test_the_picture_is_that_of_the_frame_named(videos):
    player = mf.view(videos)
    for frames in ([40, 41, 42], [7], [59], [0, 8, 16]):
        _, (_, *jpegs) = ask(player, do="frames", frames=frames)
        stripes = [Image.open(io.BytesIO(jpeg)).convert("L").resize((8, 1)) for jpeg in jpegs]
        assert np.packbits(np.array(stripes) > 127).tolist() == frames


def test_a_long_video_opens_with_frame_0_and_then_reads_the_rest(tmp_path):
    *_, long = _recordings(tmp_path, 12)
    long.tracks.xy[20_000:20_005, 1] = np.nan
    player = mf.view(write_dataset(tmp_path / "data", [long]))
    assert ask(player, do="scene")[0]["scene"]["reel"]["glimpse"]
    early = ask(player, do="frames", frames=[0])[1]
    answer, buffers = ask(player, do="frames", frames=[1, 2], glimpsed=True)
    assert buffers is None
    assert (20_000, 20_005) in dict(answer["scene"]["gaps"])["mouse2"]
    late = ask(player, do="frames", frames=[0])[1]
    assert early[0] == late[0]
    pictures = [np.array(Image.open(io.BytesIO(own[1])), float) for own in (early, late)]
    assert np.abs(pictures[0] - pictures[1]).mean() < 1


def test_a_frame_may_come_from_a_table_and_must_be_whole(videos):
    player = mf.view(videos, frame=np.int64(7))
    assert type(ask(player, do="scene")[0]["scene"]["frame"]) is int
    for wrong in (1.5, "3", None, -1, 60, np.nan):
        with pytest.raises(DataError, match="There is no frame"):
            player.frame = wrong
    assert player.frame == 7


def test_a_missing_film_is_told_and_observers_see_the_new_video(videos):
    player, seen = mf.view(videos, frame=7), []
    player.observe(lambda change: seen.append((player.video.video_id, change.new)), "frame")
    scene = ask(player, do="open", video="2")[0]["scene"]
    assert seen == [(2, 0)]
    assert "simulated. The film is missing" in scene["remark"]
    assert scene["gaps"] == [("mouse1", [])]  # with no row at all, there would be nothing to click
    with pytest.warns(DataWarning, match="2.mp4 is missing"):
        mf.view(videos, video=2)


def test_pose_files_are_shown_on_their_films(shared):
    film = shared / "data" / "videos" / "two_mice.mp4"
    player = mf.view(film.with_suffix(".slp"), films=film)
    assert ask(player, do="scene")[0]["scene"]["reel"]["film"]
    player.close()


def test_viewing_needs_no_torch(videos):
    code = "import sys, mouse_feats as mf; mf.view(sys.argv[1])._repr_mimebundle_()"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, videos.root], check=True)


def test_without_the_extra_one_message_names_it(videos, monkeypatch):
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(DataError, match=r'pip install "\.\[notebook\]"'):
        mf.view(videos)


def test_a_rule_is_shaded_only_where_it_could_not_be_judged(tmp_path):
    xy = np.full((150, 1, 1, 2), 5, np.float32)
    xy[60:90] = np.nan
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 30, "pix_per_cm_approx": 10}
    videos = write_dataset(tmp_path, [Recording(row, mf.Tracks(xy, (1,), ("nose",)))])
    (row,) = mf.view(videos, bouts=mf.measure(videos).bouts)._scene()["rows"]
    assert (row["name"], row["layers"]["unscored"]) == ("immobility", [(60, 90)])
