"""Every architecture of the installed transformers under attnhub, against eager and SDPA. Run it on a new release:

python -m tests.tools.survey_transformers [ARCHITECTURE ...]

Where eager attention and PyTorch's SDPA disagree, either one will do, and the report says which attnhub follows.
Read those lines: one of the two may be a fault in the model.
"""

import inspect
import multiprocessing
import resource
import signal
import sys
import warnings
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial

import torch
import transformers

import attnhub
from tests.support.tiny_models import ARCHITECTURES, LENGTHS, build, inputs_for, working_config

# Of the largest value. A wrong mask costs far more, and float32 rounding in a deep model somewhat less.
TOLERANCE = 1e-3
MAX_BYTES = 8 * 2**30
MAX_SECONDS = 120


def padded(model, side):
    inputs = inputs_for(model)
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if side and takes_mask and model.main_input_name != "pixel_values":
        length = LENGTHS[model.main_input_name]
        inputs["attention_mask"] = torch.ones(2, length, dtype=torch.int64)
        inputs["attention_mask"][0, slice(length // 4) if side == "left" else slice(length * 3 // 5, None)] = 0
    return inputs


def forward(model, side):
    inputs = padded(model, side)
    torch.manual_seed(0)  # some models draw masks of their own
    result = model(**inputs)
    found = [result.get("logits"), *result.values()] if isinstance(result, dict) else [result, *result]
    out, live = next(x for x in found if isinstance(x, torch.Tensor)), inputs.get("attention_mask")
    return out[live.bool()] if live is not None and out.shape[:2] == live.shape else out


def gradients(model):
    model.zero_grad()
    out = forward(model, "right")
    (out * torch.arange(out.numel()).view_as(out).sin()).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def generate(model, **settings):
    inputs = {name: x for name, x in padded(model, "left").items() if name != "decoder_input_ids"}
    settings |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    result = model.generate(
        **inputs, **settings, output_logits=True, return_dict_in_generate=True, disable_compile=True
    )
    return torch.stack(result.logits)


def generate_from_chunks(model):
    if model.config.is_encoder_decoder:
        return None  # transformers cuts the encoder's mask to the decoder's length, so eager is wrong too
    return generate(model, cache_implementation="static", prefill_chunk_size=5)


TRIALS = {
    "no padding": partial(forward, side=None),
    "left padding": partial(forward, side="left"),
    "right padding": partial(forward, side="right"),
    "gradients": gradients,
    "generate": generate,
    "beams": partial(generate, num_beams=2),
    "a static cache": partial(generate, cache_implementation="static"),
    "a prompt in chunks": generate_from_chunks,
}


def attempt(run):
    try:
        return run()
    except Exception:
        return None


def agrees(got, wanted):
    margin = TOLERANCE * wanted.nan_to_num(0, 0, 0).abs().max().item()
    return bool(torch.isclose(got, wanted, rtol=0, atol=margin, equal_nan=True).all())


def survey(name):
    """The verdict on one architecture, and a remark."""
    if (config := working_config(name)) is None:
        return "not built", ""
    references = {kind: attempt(partial(build, name, config, kind)) for kind in ("eager", "sdpa")}
    label, remarks = "loading", []
    try:
        ours = build(name, config, "attnhub")
        with attnhub.record() as decisions:
            for label, trial in TRIALS.items():
                results = {kind: attempt(partial(trial, model)) for kind, model in references.items() if model}
                if not (wanted := {kind: result for kind, result in results.items() if result is not None}):
                    continue
                got = trial(ours)
                if not (matched := [kind for kind in wanted if agrees(got, wanted[kind])]):
                    return "WRONG", label
                if len(matched) < len(wanted):
                    remarks.append(f"{label}: only with {matched[0]}")
    except attnhub.UnsupportedError as error:
        return "refused", str(error)
    except Exception as error:
        return "FAILED", f"{label}: {error!r:.200}"
    return "agrees" if decisions else "made no call", "; ".join(remarks)


def set_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    signal.alarm(MAX_SECONDS)


def survey_apart(name):
    """In a process of its own, since a config that shrinks badly can ask for any amount of memory or time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=set_limits) as worker:
        try:
            return worker.submit(survey, name).result()
        except BrokenProcessPool:
            return "unfinished", f"It crashed, or took over {MAX_SECONDS} s"


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    attnhub.register_transformers()
    verdicts = Counter()
    survey("llama")  # so that each fork starts with the lazy imports done
    for name in names:
        verdict, reason = survey_apart(name)
        verdicts[verdict] += 1
        print(f"{name}: {verdict}. {reason}".strip(), flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()))
    return bool(verdicts["WRONG"] or verdicts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ARCHITECTURES))
