"""Write tests/data/smollm2.pt: q, k and v of a pretrained model's layer, as it reads real text.

They have what random tensors lack: outlier channels, and a first token that draws most of the attention.
The model is HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0), and the text is the Gettysburg Address (public domain).

    python -m tests.tools.capture_activations
"""

from pathlib import Path

import torch

FILE = Path(__file__).parents[1] / "data" / "smollm2.pt"
MODEL, LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", 15
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those "
    "who here gave their lives that that nation might live. It is altogether fitting and proper that we should do "
    "this. But, in a larger sense, we can not dedicate, we can not consecrate, we can not hallow this ground. The "
    "brave men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. "
    "The world will little note, nor long remember what we say here, but it can never forget what they did here."
)


def main():
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def capture(module, query, key, value, attention_mask, **keywords):
        if module.layer_idx == LAYER:
            operands = {"q": query, "k": key, "v": value}
            torch.save({name: x.transpose(1, 2).bfloat16().contiguous() for name, x in operands.items()}, FILE)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **keywords)

    transformers.AttentionInterface.register("capture", capture)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="capture", dtype=torch.float32)
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))


if __name__ == "__main__":
    main()
