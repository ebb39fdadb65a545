import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mouse_feats import batching as layer  # `layer.DataModule` imports Lightning only when used
from mouse_feats.batching import DatasetConfig, load_asset
from mouse_feats.batching.file_loader import _Tickets
from mouse_feats.core.errors import DataError
from mouse_feats.training.distributed import process_group
from mouse_feats.training.steps import BatchStream

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
CLASSES = {"a": range(7), "b": range(7, 10), "c": range(10, 11)}


@pytest.fixture
def folder(tmp_path):
    for cls, ids in CLASSES.items():
        for i in ids:
            np.save(tmp_path / f"{cls}{i:02}.npy", np.array(float(i)))
    return tmp_path


def config(folder, **settings):
    datapath = {cls: folder / f"{cls}*.npy" for cls in CLASSES}
    return DatasetConfig.parse(**{"datapath": datapath, "batch_size": 2} | settings)


def draw(asset):
    return np.array([asset, random.random(), np.random.rand(), torch.rand(()).item()])  # noqa: NPY002


def doubled(asset):  # not a lambda, which reaches a worker only by fork
    return np.array(asset * 2)


def process(samples):
    return [{"x": s.asset, "jitter": random.random(), "pid": os.getpid()} for s in samples]


def module(folder, options=(), **settings):
    stages = ("train", "val", "predict")
    configs = {f"{stage}_config": config(folder, **settings) for stage in stages}
    transforms = {f"{stage}_transform": draw for stage in stages}
    return layer.DataModule(process, **configs | transforms | dict(options))


def rows(batches):
    "A row for each sample: its id, the transform's three draws, and the draw of `process_fn`."
    return [row for b in batches for row in torch.column_stack([b["x"], b["jitter"]]).tolist()]


def ids(table):
    return [int(row[0]) for row in table]


def test_every_epoch_is_new_and_every_draw_is_different(folder):
    data = module(folder)
    epochs = [rows(data.train_dataloader()) for _ in range(3)]
    assert all(sorted(ids(epoch)) == list(range(11)) for epoch in epochs)
    assert len({tuple(ids(epoch)) for epoch in epochs}) == 3
    assert len(np.unique(np.array(epochs)[..., 1:].astype("f4"))) == 3 * 11 * 4
    assert [rows(module(folder).batches(epoch)) for epoch in (2, 1, 0)] == epochs[::-1]
    assert rows(module(folder, {"seed": 1}).batches(0)) not in epochs


@pytest.mark.parametrize(
    ("persistent", "start_method"),
    [(False, None), (True, None), pytest.param(True, "spawn", marks=pytest.mark.slow)],
)
def test_workers_serve_what_no_workers_do(folder, persistent, start_method):
    plain = module(folder, persistent_workers=True, pin_memory=True)
    data = module(
        folder, {"start_method": start_method}, num_workers=2, persistent_workers=persistent
    )
    pids = set()
    for epoch in (0, 1, 5, 0):
        next(iter(data.batches(9)))  # a pass that is abandoned leaves nothing behind
        batches = list(data.batches(epoch))
        assert rows(batches) == rows(plain.batches(epoch))
        pids |= {int(batch["pid"][0]) for batch in batches}
    assert os.getpid() not in pids
    assert len(pids) == (2 if persistent else 8)
    assert rows(data.train_dataloader()) == rows(plain.batches(1))
    assert pickle.loads(pickle.dumps(data)).train_config == data.train_config


def test_the_loop_resumes_in_the_middle_of_an_epoch(folder):
    whole, resumed = (
        BatchStream(
            module(folder, num_workers=n, persistent_workers=True).batches, torch.device("cpu")
        )
        for n in (0, 1)
    )
    for _ in range(8):
        whole.take()
    resumed.load_state_dict(whole.state_dict())
    assert rows(resumed.take() for _ in range(9)) == rows(whole.take() for _ in range(9))


def test_loading_leaves_the_global_generators_alone(folder):
    data, after = module(folder), []
    for passes in (0, 1):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
        for _ in range(passes):
            list(data.train_dataloader())
        after.append(draw(0).tolist())
    assert after[0] == after[1]


def test_evaluation_is_by_class_whole_in_order_and_fixed(folder):
    data = module(folder, {"predict_transform": lambda x: draw(-x)}, drop_last=True)
    assert len(rows(data.train_dataloader())) == 10
    for loaders, sign in [(data.val_dataloader(), 1), (data.predict_dataloader(), -1)]:
        assert list(loaders) == list(CLASSES)
        for cls, loader in loaders.items():
            assert ids(rows(loader)) == [sign * i for i in CLASSES[cls]]
            assert rows(loader) == rows(loader)


def test_a_changed_config_is_heeded(folder):
    data = module(folder, shuffle=False)
    assert ids(rows(data.batches(3))) == list(range(11))
    data.train_config.batch_size = 11
    assert len(data.train_dataloader()) == 1


@pytest.mark.parametrize("tokenizer", [int, SimpleNamespace(tokenize=int)])
def test_tokens_ride_with_the_transformed_sample(folder, tokenizer):
    configs = {"mine": DatasetConfig(datapath=folder / "b*", batch_size=3, num_workers=1)}
    options = {
        "val_config": configs,
        "val_transform": doubled,
        "tokenizer": tokenizer,
    }
    (batch,) = layer.DataModule(**options).val_dataloader()["mine"]
    assert batch["tokens"] == batch["asset"].tolist() == [14, 16, 18]
    assert batch["cls"] == ["mine"] * 3
    (samples,) = layer.DataModule(**options, debug=True).val_dataloader()["mine"]
    assert [(s.path.stem, s.tokens) for s in samples] == [("b07", 14), ("b08", 16), ("b09", 18)]


class Doubles:
    def apply(self, *, asset):
        return doubled(asset)


class DoublesInPlace:
    def apply(self, *, asset):
        asset *= 2


class DoublingModule(torch.nn.Module):  # whose `apply` is torch's
    def forward(self, asset):
        return doubled(asset)


@pytest.mark.parametrize("transform", [Doubles(), DoublesInPlace(), DoublingModule()])
@pytest.mark.parametrize("in_datapath", [True, False])
def test_an_object_as_the_transform_and_none_as_a_class(folder, transform, in_datapath):
    files = folder / "b*"
    one = DatasetConfig.parse(datapath={None: files} if in_datapath else files, batch_size=3)
    configs = {"train_config": one, "val_config": one if in_datapath else {None: one}}
    data = layer.DataModule(**configs, train_transform=transform, val_transform=transform)
    data = pickle.loads(pickle.dumps(data))
    (batch,) = data.val_dataloader()[None]
    assert (batch["asset"].tolist(), batch["cls"]) == ([14, 16, 18], [None] * 3)
    assert sorted(next(iter(data.train_dataloader()))["asset"].tolist()) == [14, 16, 18]


def test_files_are_read_late_and_debug_reads_them_here(folder):
    read = []
    options = {"load_fn": lambda path: read.append(path) or 0, "debug": True}
    loader = module(folder, options, num_workers=2, persistent_workers=True).train_dataloader()
    assert not read
    assert [sample.path for sample in next(iter(loader))] == read


def test_faults_name_the_file(folder):
    np.save(folder / "b08.npy", np.zeros(2))
    with pytest.raises(DataError, match=r"'asset' in sample 1.*b07.npy, .*b08.npy"):
        list(layer.DataModule(val_config=config(folder)).val_dataloader()["b"])
    with pytest.raises(ZeroDivisionError, match=r"c10\.npy"):
        list(module(folder, {"val_transform": lambda x: 1 / 0}).val_dataloader()["c"])
    (folder / "c10.npy").write_bytes(b"cut")
    batches = iter(module(folder, num_workers=1).val_dataloader()["c"])
    with pytest.raises(DataError, match=r"c10\.npy cannot be read"):
        next(batches)
    assert not list(batches)  # which also stops the worker


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_config": None}, "Give it a train_config"),
        ({"train_config": {}}, "one DatasetConfig"),
        ({"val_config": {"a": "*.npy"}}, "val_config must be"),
        ({"tokenizer": "bpe"}, "tokenizer must be a function"),
        ({"train_transform": lambda x: None}, "gave None"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_a_bad_module_is_explained(folder, options, message):
    with pytest.raises(DataError, match=message):
        list(module(folder, options).train_dataloader())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_worker": 1}, "Did you mean 'num_workers'"),
        ({"cls": 1}, "unknown setting 'cls'"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 12, "drop_last": True}, "leaves no batch"),
        ({"datapath": {}}, "no classes"),
        ({"datapath": {"a": []}}, "'a' has no files"),
        ({"datapath": [3]}, "has 3"),
        ({"datapath": {"a": "absent*.npy"}}, "No file matches"),
    ],
)
def test_a_bad_config_is_explained(folder, settings, message):
    with pytest.raises(DataError, match=message):
        module(folder, **settings).train_dataloader()


def test_a_file_matched_twice_counts_once(folder):
    files = DatasetConfig(datapath=[folder / "b09.npy", folder / "**" / "b*"]).files()
    assert [Path(path).stem for _, path in files] == ["b09", "b07", "b08"]


def test_assets_load_by_suffix(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1, 2])
    torch.save({"x": torch.tensor([1, 2])}, tmp_path / "a.pt")
    (tmp_path / "a.JSON").write_text('{"x": [1, 2]}', encoding="utf-8-sig")
    for name in ("a.npz", "a.pt", "a.JSON"):
        assert list(load_asset(tmp_path / name)["x"]) == [1, 2]
    (tmp_path / "a.txt").write_text("café", encoding="utf-8")
    assert load_asset(tmp_path / "a.txt") == "café"
    Image.fromarray(np.array([[7, 60000]], np.uint16)).save(tmp_path / "deep.png")
    assert load_asset(tmp_path / "deep.png").tolist() == [[[7, 60000]]]


@pytest.mark.parametrize("suffix", ["npy", "npz", "pt", "png", "json", "txt", "pkl"])
def test_a_pickle_is_never_loaded_whatever_its_name(tmp_path, suffix):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / f"a.{suffix}").write_bytes(pickle.dumps(Marker(), protocol=2))
    with pytest.raises(DataError, match=rf"a\.{suffix}"):
        load_asset(tmp_path / f"a.{suffix}")
    assert not (tmp_path / "ran").exists()


@given(st.integers(1, 30), st.integers(1, 8), st.booleans())
def test_ranks_share_out_any_count(count, ranks, train):
    samplers = [_Tickets(count, r, ranks, train=train, shuffle=True, seed=0) for r in range(ranks)]
    shares = [list(sampler) for sampler in samplers]
    assert [len(share) for share in shares] == [len(sampler) for sampler in samplers]
    seen = sorted(ticket for share in shares for ticket in share)
    assert (sorted(set(seen)) if train else seen) == list(range(count))
    assert not train or {len(share) for share in shares} == {-(-count // ranks)}


def two_ranks(job, folder):
    "Run this file's function `job` under torchrun, and return what each rank reported."
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with subprocess.Popen([*torchrun, __file__, job.__name__, str(folder)]) as process:
        try:
            assert process.wait(400) == 0
        finally:
            process.terminate()  # torchrun passes this on to its workers
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def read_everything(folder):
    sys.modules["lightning"] = None  # this job runs as it would without the extra
    data = module(folder, num_workers=2, persistent_workers=True)  # made before the group is
    torch.distributed.init_process_group("gloo")
    seen = {"train": [rows(data.batches(epoch)) for epoch in (0, 1)]}
    for stage, loaders in [("val", data.val_dataloader()), ("predict", data.predict_dataloader())]:
        seen[stage] = {cls: rows(loader) for cls, loader in loaders.items()}
    torch.distributed.destroy_process_group()
    return seen


def test_two_ranks_see_each_evaluation_sample_exactly_once(folder):
    first, second = two_ranks(read_everything, folder)
    for cls, loader in module(folder).val_dataloader().items():
        for stage in ("val", "predict"):
            seen = sorted(first[stage][cls] + second[stage][cls])
            assert ids(seen) == list(CLASSES[cls])
            assert [row[:4] for row in seen] == [row[:4] for row in rows(loader)]
    for mine, theirs in zip(first["train"], second["train"], strict=True):
        assert len(mine) == len(theirs) == 6
        assert set(ids(mine + theirs)) == set(range(11))
    assert ids(first["train"][0]) != ids(first["train"][1])


def lightning_parts(folder, **options):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), {}

        def note(self, stage, batch):
            self.seen.setdefault(stage, []).extend(rows([batch]))
            return self.layer(batch["x"][:, :1].float()).square().mean()

        def training_step(self, batch):
            return self.note(f"train{self.current_epoch}", batch)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.note(f"val{self.current_epoch}", batch)

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            self.note("predict", batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options |= dict.fromkeys(off, False) | {"accelerator": "cpu", "num_sanity_val_steps": 0}
    return Model(), lightning.Trainer(default_root_dir=folder, **options)


@pytest.mark.slow
def test_a_lightning_trainer_fits_resumes_and_predicts(folder):
    pytest.importorskip("lightning")
    workers = {"num_workers": 2, "persistent_workers": True}
    model, trainer = lightning_parts(folder, max_epochs=2)
    data = module(folder, **workers)
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(folder / "last.ckpt")
    trainer.predict(model, datamodule=data)
    assert ids(model.seen["val1"]) == ids(model.seen["predict"]) == list(range(11))
    resumed, trainer = lightning_parts(folder, max_epochs=4)
    data = module(folder, {"val_config": None}, **workers)
    trainer.fit(resumed, datamodule=data, ckpt_path=folder / "last.ckpt")
    assert list(resumed.seen) == ["train2", "train3"]
    for epoch in range(4):
        assert (model.seen | resumed.seen)[f"train{epoch}"] == rows(module(folder).batches(epoch))


def fit_with_lightning(folder):
    model, trainer = lightning_parts(folder, max_epochs=2, devices=2, strategy="ddp")
    data = module(folder)
    with process_group(
        "cpu"
    ):  # Lightning never ends a gloo group, whose threads can abort the exit
        trainer.fit(model, datamodule=data)
        trainer.predict(model, datamodule=data)
    return model.seen


@pytest.mark.slow
def test_lightning_on_two_ranks_pads_no_evaluation(folder):
    pytest.importorskip("lightning")
    first, second = two_ranks(fit_with_lightning, folder)
    for stage in ("val0", "val1", "predict"):
        assert sorted(ids(first[stage] + second[stage])) == list(range(11))
    assert set(ids(first["train1"] + second["train1"])) == set(range(11))


if __name__ == "__main__":
    report = globals()[sys.argv[1]](Path(sys.argv[2]))
    Path(sys.argv[2], f"rank{os.environ['RANK']}.json").write_text(json.dumps(report))
