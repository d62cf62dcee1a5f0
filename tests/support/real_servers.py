"""Starts llama-server and Ollama on the loopback address, serving a Llama model that is converted to GGUF here."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support import ROOT
from tests.support.waiting import wait_until_it_answers


def find_program(name):
    """A program that `make servers` has installed, or one on the PATH."""
    installed = [str(folder) for folder in (ROOT / ".servers").glob("*/bin")]
    return shutil.which(name, path=os.pathsep.join([*installed, os.environ["PATH"]]))


def write_gguf(model, tokenizer, path):
    """Write a Llama model with SmolLM2's kind of tokenizer as a GGUF file, in float32."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)

    ids = range(config.vocab_size)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = [
        gguf.TokenType.CONTROL if token in tokenizer.added_tokens_decoder else gguf.TokenType.NORMAL for token in ids
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight = weight.detach().float()
        if ".q_proj." in name or ".k_proj." in name:
            # llama.cpp rotates neighbouring rows together, where transformers pairs the two halves of a head.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source, target, kind):
    subprocess.run([find_program("llama-quantize"), source, target, kind], check=True, capture_output=True)


@contextlib.contextmanager
def llama_server(path, *options, threads=1):
    """Serve a GGUF file, or all those in a folder, and yield the server's address."""
    port = _free_port()
    command = [
        find_program("llama-server"),
        "--models-dir" if Path(path).is_dir() else "-m",
        path,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
    ]
    command += ["-c", "2048", "-t", str(threads), *options]
    with _running(command, os.environ, f"http://127.0.0.1:{port}", "/health", Path(path).parent) as url:
        yield url


@contextlib.contextmanager
def ollama(path, models, threads=1):
    """Serve a GGUF file once for each name in `models`, with those lines in its Modelfile. Yield the address."""
    host, program = f"127.0.0.1:{_free_port()}", find_program("ollama")
    # Ollama keeps its models in the home folder, so servers that shared one would overwrite each other's.
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "HOME": home}
        with _running([program, "serve"], environment, f"http://{host}", "/api/version", Path(path).parent) as url:
            for name, lines in models.items():
                modelfile = Path(home) / "Modelfile"
                modelfile.write_text(f"FROM {path}\nPARAMETER num_thread {threads}\n{lines}\n")
                command = [program, "create", name, "-f", modelfile]
                subprocess.run(command, env=environment, check=True, capture_output=True)
            yield url


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def _running(command, environment, url, health, folder):
    log = folder / f"{url.rpartition(':')[2]}.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        wait_until_it_answers(process, url + health, log)
        yield url
    finally:
        process.terminate()
        process.wait(30)
