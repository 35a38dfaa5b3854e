"""Pictures in conversations, with tiny random towers of each supported kind."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import TINY_SFT, assert_same_curve, call, crash_at, in_turn, last_json, metrics, weights_bytes, write_rows
from PIL import Image
from safetensors.torch import load_file

import sft
from common import hf
from common.chat.conversations import IMAGE, FieldSettings, parse
from common.chat.images import Gallery, VisionSettings, open_picture, with_vision
from common.console import UserError
from common.tables.rows import Row
from model_vision import Tower

ANSWERS = {"red": "a bird.", "blue": "the sea!", "white": "us."}
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
EYES = SHAPE | {"image_size": 16, "patch_size": 4}
CPU = torch.device("cpu")


def save_tower(folder, kind):
    torch.manual_seed(0)
    halves = {"vision_config": EYES, "text_config": SHAPE} if kind in ("clip", "siglip") else EYES
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **halves)).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, base_run):
    """Rows with none, one or two pictures, whose answers follow from the colours alone."""
    folder = tmp_path_factory.mktemp("pictures")
    for colour in ANSWERS:
        Image.new("RGB", (20, 12), colour).save(folder / f"{colour}.png")
    rows = [{"image": f"{colour}.png", "prompt": "the cat", "response": answer} for colour, answer in ANSWERS.items()]
    rows += [{"images": ["white.png", "red.png"], "prompt": "<image> sees <image>", "response": "a dog"}]
    rows += [{"prompt": "us", "response": "the cat"}] * 2
    values = {"data": write_rows(folder / "rows.jsonl", rows * 5), "init_from": base_run, "image_tokens": 2}
    return TINY_SFT | values | {"vision_tower": save_tower(folder / "tower", "dinov2")}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("seeing") / "run"
    call(
        "sft",
        **run | {"val_fraction": 0, "max_steps": 120, "lr": 0.01, "eval_every": 0, "save_every": 0},
        out_dir=folder,
    )
    return folder


def test_the_answer_follows_the_picture(seeing, run, capsys):
    for colour, answer in ANSWERS.items():
        picture = run["data"].with_name(f"{colour}.png")
        call("generate", init_from=seeing, image=picture, prompt="the cat", temperature=0, repetition_penalty=1.01)
        assert capsys.readouterr().out == answer + "\n"
    call("eval", init_from=seeing, data=run["data"], task="exact", max_new_tokens=8)
    assert last_json(capsys)["accuracy"] == 1
    call("eval", init_from=seeing, data=run["data"], check_hf=True)
    assert last_json(capsys)["loss"] < 0.05


@pytest.mark.parametrize("kind", ["dinov2", "vit", "clip", "siglip"])
def test_each_kind_of_tower_gives_the_means_of_its_patches(tmp_path, base_run, kind):
    picture = Image.fromarray(np.random.RandomState(0).randint(256, size=(16, 16, 3), dtype=np.uint8))
    picture.save(tmp_path / "noise.png")
    cfg = VisionSettings(vision_tower=str(save_tower(tmp_path, kind)), image_tokens=2)
    gallery = Gallery(with_vision(hf.find(str(base_run)).config, cfg))
    gallery.ids(str(tmp_path / "noise.png"))
    model = transformers.AutoModel.from_pretrained(tmp_path)
    pixels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    grid = getattr(model, "vision_model", model)(pixels).last_hidden_state[0, int(kind != "siglip") :].view(4, 4, 16)
    expected = torch.stack([grid[:, :2].mean(dim=(0, 1)), grid[:, 2:].mean(dim=(0, 1))])
    np.testing.assert_allclose(gallery.features(CPU, None), expected.detach(), rtol=2e-3, atol=2e-3)


def test_pictures_come_out_as_a_viewer_shows_them(tmp_path):
    def seen(picture, name, **options):
        picture.save(tmp_path / name, **options)
        return np.asarray(open_picture(str(tmp_path / name))).tolist()

    assert seen(Image.new("L", (1, 1), 77), "grey.png") == [[[77] * 3]]
    assert seen(Image.fromarray(np.array([[77 * 257]], dtype=np.uint16)), "deep.png") == [[[77] * 3]]
    assert seen(Image.fromarray(np.array([[77 * 257]], dtype=np.uint16)), "deep.pgm") == [[[77] * 3]]
    assert seen(Image.new("F", (1, 1), 0.2), "float.tiff") == [[[51] * 3]]
    assert seen(Image.new("RGBA", (1, 1), (0, 0, 0, 0)), "clear.png") == [[[255] * 3]]
    assert seen(Image.new("LA", (1, 1), (0, 128)), "half.png") == [[[127] * 3]]
    assert seen(Image.new("P", (1, 1), 0), "palette.png", transparency=0) == [[[255] * 3]]
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert seen(Image.fromarray(np.array([[10, 20]], dtype=np.uint8)), "turned.png", exif=exif) == [
        [[10] * 3],
        [[20] * 3],
    ]


def parts(*content):
    return {"messages": [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "b"}]}


@pytest.mark.parametrize(
    "row",
    [
        {"image": "x.png", "conversations": [{"from": "human", "value": "<image>\na"}, {"from": "gpt", "value": "b"}]},
        {"Images": '["x.png"]', "question": "a", "answer": "b"},
        {"images": ["x.png"]} | parts({"type": "image"}, {"type": "text", "text": "a"}),
        parts({"type": "image", "image": "x.png"}, {"type": "text", "text": "a"}),
        parts({"type": "image_url", "image_url": {"url": "file://x.png"}}, {"type": "text", "text": "a"}),
    ],
)
def test_each_layout_gives_the_same_turn(tmp_path, row):
    turn = parse(Row("here", row, tmp_path), FieldSettings()).messages[0]
    assert turn == {"role": "user", "content": IMAGE + "a", "images": [str(tmp_path / "x.png")]}


def test_a_typed_mark_stays_text_in_a_row_without_pictures(run, tmp_path, capsys):
    rows = [{"prompt": f"an <image> tag{IMAGE}", "response": "b", "image": None}]
    rows += [{"prompt": "a", "response": "b", "image": str(run["data"].with_name("red.png"))}]
    call("sft", **run | {"data": write_rows(tmp_path / "rows.jsonl", rows)}, preview=2, mask_prompt=False)
    assert f"an <image> tag{IMAGE}" in (shown := capsys.readouterr().out) and "]]<2 image tokens>[[a" in shown


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "gone.png is missing"),
        ({"image": "cut.png"}, "cut.png cannot be read"),
        ({"image": "rows.jsonl"}, "cannot be read"),
        ({"image": "https://example.org/a.png"}, "must be a local file"),
        ({"image": "cut.png", "prompt": "<image><image>"}, "1 pictures, but has 2 places"),
    ],
)
def test_a_bad_picture_names_its_row_before_training(run, tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes(run["data"].with_name("red.png").read_bytes()[:50])
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"} | extra for extra in ({}, row)])
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        call("sft", **run | {"data": data}, out_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_without_a_tower_does_not_pass_over_pictures(run, chat_run, tmp_path):
    blind = run | {"vision_tower": None, "image_tokens": None, "out_dir": tmp_path}
    with pytest.raises(UserError, match="line 1: this model reads no pictures"):
        call("sft", **blind)
    with pytest.raises(UserError, match="reads no pictures"):
        call("generate", init_from=chat_run, image=run["data"].with_name("red.png"))


@pytest.mark.parametrize("way", [{"projector_only": True}, {"lora_rank": 2}, {}], ids=str)
def test_each_way_trains_its_part_and_resumes_exactly_without_the_tower(seeing, run, tmp_path, way, monkeypatch):
    monkeypatch.setattr(Tower, "__init__", None)  # the features were computed for `seeing`
    run = run | way | {"init_from": seeing, "vision_tower": None, "image_tokens": None}
    call("sft", **run, out_dir=tmp_path / "whole")
    with crash_at(sft, 6):
        call("sft", **run, out_dir=tmp_path / "broken")
    call("sft", **run, out_dir=tmp_path / "broken")
    before, whole, broken = (
        (weights_bytes(folder), (folder / "projector.safetensors").read_bytes())
        for folder in (seeing, tmp_path / "whole", tmp_path / "broken")
    )
    assert whole == broken and whole[1] != before[1] and (whole[0] == before[0]) == ("projector_only" in way)
    assert metrics(tmp_path / "whole", "loss")[0] < 0.05  # it started from the trained projector


def test_packed_rows_and_two_processes_give_the_curve_of_single_rows(run, tmp_path):
    ways = {"full": {}, "projector": {"projector_only": True}, "lora": {"lora_rank": 2}}
    hardware = {0: {"micro_batch_size": 1}, 3: {"zero_stage": 3, "activation_checkpointing": True}}
    run = run | {"max_steps": 4}
    for name, way in ways.items():
        call("sft", **run | way, packing=False, micro_batch_size=1, out_dir=tmp_path / name)
    jobs = {f"{name}-{i}": ("sft", run | way | one) for name, way in ways.items() for i, one in hardware.items()}
    in_turn(tmp_path, jobs)
    for job in jobs:
        assert_same_curve(tmp_path / job, tmp_path / job[:-2])
        projectors = (load_file(tmp_path / name / "projector.safetensors") for name in (job, job[:-2]))
        torch.testing.assert_close(*projectors, atol=1e-3, rtol=0)


def test_pictures_are_never_passed_over_in_silence(run, seeing, base_run, chat_file, tmp_path):
    row = {"image": "red.png", "question": "a", "choices": ["the", "us"], "answer": "us"}
    data = write_rows(tmp_path / "rows.jsonl", [row])
    with pytest.raises(UserError, match="line 1: only task=exact"):
        call("eval", init_from=seeing, data=data)
    with pytest.raises(UserError, match="line 1: this model reads no pictures"):
        call("eval", init_from=base_run, data=data, task="exact")
    with pytest.raises(UserError, match="shows a picture"):
        call("sft", **run | {"data": chat_file}, out_dir=tmp_path / "out")
    row = parts({"type": "input_image", "image_url": "x.png"}, {"type": "input_text", "text": "a"})
    assert parse(Row("here", row), FieldSettings(image_field="")).messages[0] == {"role": "user", "content": "a"}
