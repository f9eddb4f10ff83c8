"""A pretrained image classifier gets its images through its own preprocessing."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from training.language import tiny

import fl_dp
from fl_dp.base.errors import InputError

LEARNING = "dp=none train.optimizer=adam train.lr=0.03 server.lr=1 server.momentum=0 rounds=4"


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return tiny.saved_vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Of every size, and some in grey."""
    root, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in (("train", 12), ("test", 3)):
        for level, name in enumerate(("dark", "light", "mid")):
            (root / split / name).mkdir(parents=True)
            for row in range(count):
                shape = (20 + row, 30, 3) if row % 3 else (9, 9)
                pixels = generator.integers(60, size=shape) + (0, 190, 95)[level]
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{row}.png")
    return root


@pytest.fixture
def seeing(vit):
    return f"model=huggingface model.pretrained={vit} finetune.lora.rank=2 clients.count=2"


@pytest.mark.slow_except("dp=none *")
@pytest.mark.parametrize("privacy", [LEARNING, "dp=dp_sgd rounds=1"])
def test_the_scores_are_those_of_the_models_own_preprocessing(run, seeing, photos, vit, privacy):
    files = f"data=file data.path={photos / 'train'} data.test_path={photos / 'test'}"
    result = run(f"{seeing} {files} {privacy}")
    assert not any("slower" in warning for warning in result.warnings)
    base = transformers.AutoModelForImageClassification.from_pretrained(
        vit, num_labels=3, ignore_mismatched_sizes=True
    )
    model = peft.PeftModel.from_pretrained(base, result.folder / "adapter")
    images = [Image.open(file).convert("RGB") for file in sorted(photos.glob("test/*/*"))]
    inputs = transformers.AutoImageProcessor.from_pretrained(vit)(images, return_tensors="pt")
    outputs = model(**inputs, labels=torch.arange(9) // 3)
    assert result.loss == pytest.approx(outputs.loss.item(), abs=1e-5)
    for given in (photos / "test", images):
        chances = fl_dp.predict(result.folder, given).filter(like="probability").to_numpy()
        assert chances == pytest.approx(outputs.logits.softmax(1).detach().numpy(), abs=1e-5)


@pytest.mark.slow
def test_a_folder_through_datasets_and_from_python_gives_the_same_run(
    run, seeing, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    pairs = {
        split: [
            (Image.open(file), ("dark", "light", "mid").index(file.parent.name))
            for file in sorted(photos.glob(f"{split}/*/*"))
        ]
        for split in ("train", "test")
    }
    hub = run(f"{seeing} {LEARNING} data=huggingface data.path={photos} data.label=label")
    own = run(f"{seeing} {LEARNING}", train_data=pairs["train"], test_data=pairs["test"])
    assert [entry["label"] for entry in hub.per_class] == ["dark", "light", "mid"]
    assert hub.loss == pytest.approx(own.loss, abs=1e-5)
    assert hub.accuracy > 0.6


@pytest.mark.slow
def test_pixels_in_an_archive_keep_their_levels(run, seeing, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(20, 9, 9), dtype=np.uint8)
    labels = np.arange(20) % 2
    np.savez(
        file := tmp_path / "set.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels
    )
    result = run(f"{seeing} rounds=1 finetune.lora.rank=null dp=dp_sgd data=file data.path={file}")
    chances = fl_dp.predict(result.folder, [*map(Image.fromarray, pixels)]).iloc[:, 1:].to_numpy()
    assert result.loss == pytest.approx(-np.log(chances[np.arange(20), labels]).mean(), abs=1e-5)
    assert fl_dp.predict(result.folder, pixels).iloc[:, 1:].to_numpy() == pytest.approx(chances)


def test_what_is_no_image_is_named(run, seeing, table, photos, tmp_path):
    with pytest.raises(InputError, match=r"classifies images, and .* holds none"):
        run(f"{seeing} data=file data.path={table} data.text=line data.label=mood")
    for name in "ab":
        (tmp_path / "set" / name).mkdir(parents=True)
        for row in range(3):
            (tmp_path / "set" / name / f"{row}.png").write_bytes(b"no picture")
    with pytest.raises(InputError, match=r"Cannot read .*\.png as an image"):
        run(f"{seeing} data=file data.path={tmp_path / 'set'}")


@pytest.mark.slow
def test_a_model_without_linear_layers_gets_lora_in_its_convolutions(
    run, seeing, photos, vit, tmp_path
):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(base := tmp_path / "resnet")
    transformers.AutoImageProcessor.from_pretrained(vit).save_pretrained(base)
    files = f"data=file data.path={photos / 'train'} model.pretrained={base}"
    result = run(f"{seeing} {files} dp=dp_sgd rounds=1")
    assert any("convolution.lora_A" in name for name in result.state_dict)
    assert not any("running" in name for name in result.state_dict)
    assert len(fl_dp.predict(result.folder, photos / "test")) == 9
