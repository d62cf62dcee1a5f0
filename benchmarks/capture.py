"""What `capture` adds to a call: python -m benchmarks.capture

A call's own time varies by more than capture costs, so this takes the time spent around the call, not a difference.
"""

import statistics
import time

import transformers as tf

import beamviz

CALLS = [
    ("distilbert/distilgpt2", 1, {"max_new_tokens": 8}),
    ("distilbert/distilgpt2", 8, {"max_new_tokens": 32, "num_beams": 4}),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, {"max_new_tokens": 8}),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, {"max_new_tokens": 64, "do_sample": True}),
]


def main() -> None:
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    plain, inner = tf.GenerationMixin.generate, []

    def timed(*args, **kwargs):
        start = time.perf_counter()
        output = plain(*args, **kwargs)
        inner.append(time.perf_counter() - start)
        return output

    tf.GenerationMixin.generate = timed
    print("| Model | Rows x beams x tokens | The call, ms | Added, ms | Added |\n|---|---|---|---|---|")
    for name, rows, settings in CALLS:
        model = tf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        inputs = tf.AutoTokenizer.from_pretrained(name)(["The cat sat on the"] * rows, return_tensors="pt")
        added, tokens = [], settings["max_new_tokens"]
        for _ in range(5):
            start = time.perf_counter()
            with beamviz.capture():
                model.generate(**inputs, **settings, min_new_tokens=tokens)
            added.append(time.perf_counter() - start - inner[-1])
        call, extra = statistics.median(inner[-5:]), statistics.median(added)
        shape = f"{rows} x {settings.get('num_beams', 1)} x {tokens}"
        print(f"| {name.split('/')[1]} | {shape} | {1e3 * call:,.0f} | {1e3 * extra:.1f} | {extra / call:.1%} |")


if __name__ == "__main__":
    main()
