"""Image-text models see their images."""

import pytest
import torch
import transformers as tf
from PIL import Image

import beamviz
from beamviz import Search
from tests import tiny

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 24, "num_key_value_heads": 2, "initializer_range": 0.25}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def llava():
    vision = tf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**TEXT), image_token_index=23)
    return config, lambda pixels: {"input_ids": [[4, *[23] * 4, 5]], "pixel_values": pixels(1, 3, 8, 8)}


def qwen():
    """Its patches have no axis for the row, and its positions have three."""
    config = tf.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        **{"image_token_id": 23, "video_token_id": 22, "vision_start_token_id": 21, "vision_end_token_id": 20},
    )
    ids = {"input_ids": [[4, 21, *[23] * 4, 20, 5]], "mm_token_type_ids": [[0, 0, 1, 1, 1, 1, 0, 0]]}
    return config, lambda pixels: ids | {"pixel_values": pixels(16, 24), "image_grid_thw": [[1, 4, 4]]}


def tiny_vision(make):
    """A model, and a function from a seed to a prompt with an image."""
    config, prompt = make()
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and ("projector" in name or "merger" in name):
            weight.data *= 20
    model.generation_config.suppress_tokens = [2, 20, 21, 22, 23]

    def inputs(seed):
        generator = torch.Generator().manual_seed(seed)
        given = prompt(lambda *shape: torch.randn(shape, generator=generator))
        return {name: torch.as_tensor(value) for name, value in given.items()}

    return model, inputs


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("make", [llava, qwen])
def test_a_processors_output(make, width, tmp_path):
    model, inputs = tiny_vision(make)
    searches = [Search(model, inputs(seed), num_beams=width, max_new_tokens=6).run() for seed in (0, 1)]
    for seed, search in enumerate(searches):
        expected = model.generate(**inputs(seed), num_beams=width, max_new_tokens=6)[0, -6:]
        assert search.results[0].tokens == tuple(expected.tolist())
    assert searches[0].results[0].score != searches[1].results[0].score
    assert searches[0].nodes.roots() != searches[1].nodes.roots()
    tiny.assert_debuggable(searches[0], model, tmp_path)
    assert "# pixel_values: your tensor" in searches[0].generate_call()


@pytest.mark.hub
def test_chat_messages_with_an_image(tmp_path):
    def chat(colour):
        parts = [{"type": "image", "image": Image.new("RGB", (64, 64), colour)}]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "What colour is this? One word."}]}]

    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    settings = {"num_beams": 1, "max_new_tokens": 3, "dtype": "float32"}
    red, green = (Search(SMOLVLM, chat(colour), processor, **settings).run() for colour in ("red", "green"))
    assert "red" in red.results[0].text.lower()
    assert "green" in green.results[0].text.lower()
    assert red.verify()
    red.save(tmp_path / "saved")
    assert beamviz.explore(beamviz.load(tmp_path / "saved", SMOLVLM)).search.results == red.results
