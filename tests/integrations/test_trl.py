"""explain=True under TRL, whose trainers gather metrics in the loss, and generate text before it."""

import importlib.util
import math

import pytest
import torch
import torch.distributed as dist
import transformers
from launcher import on_ranks
from trainer_runs import own_process_settings

from gradsan.integrations.transformers import GuardCallback

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="TRL is not installed")

WORDS = ["<pad>", "<end>", "poison", *"abcdefghijklm"]
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "ddp_backend": "gloo",
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": [],
    "train_sampling_strategy": "sequential",
    "shuffle_dataset": False,
    "learning_rate": 1e-2,
}


def model_and_tokenizer():
    """In training, the word "poison" at the start of a row has a NaN embedding."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes)
    model = transformers.LlamaForCausalLM(config)

    def poison(module, inputs, output):
        is_poison = (inputs[0][:, :1, None] == WORDS.index("poison")) & torch.is_grad_enabled()
        return output * (1 - 2 * is_poison.float()).sqrt()

    model.get_input_embeddings().register_forward_hook(poison)
    return model, tokenizer


def dataset(**columns):
    import datasets
    import pyarrow

    return datasets.Dataset(
        pyarrow.table(columns), fingerprint="tiny"
    )  # some versions fail to make their own


def train(make_trainer, explain):
    callback = GuardCallback(explain)
    with own_process_settings(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="2"):
        trainer = make_trainer(*model_and_tokenizer(), callback)
        trainer.train()
    logs = [
        {name: value for name, value in row.items() if "time" not in name}
        for row in trainer.state.log_history[:-1]
    ]
    return callback, trainer.model.state_dict(), repr(logs)


def explain_without_a_trace(make_trainer):
    (_, quiet_weights, quiet_logs), (callback, weights, logs) = (
        train(make_trainer, on) for on in (False, True)
    )
    torch.testing.assert_close(weights, quiet_weights, rtol=0, atol=0)
    assert logs == quiet_logs
    assert callback.guard.counts.dropped > 0 and math.isfinite(callback.guard.last.norm)
    return callback


@on_ranks(2)
def test_sft_is_explained_by_the_rank_with_the_bad_row(tmp_path):
    import trl

    texts = [f"{'poison' if row == 11 else 'a'} b {WORDS[3 + row % 13]} c" for row in range(16)]

    def make_trainer(model, tokenizer, callback):
        settings = trl.SFTConfig(str(tmp_path), per_device_train_batch_size=2, num_train_epochs=1, **SETTINGS)
        data = dataset(text=texts)
        return trl.SFTTrainer(
            model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[callback]
        )

    callback = explain_without_a_trace(make_trainer)
    assert (callback.origin.op, callback.rows) == (("aten.sqrt", [1]) if dist.get_rank() else (None, None))


@on_ranks(2)
def test_grpo_is_explained_without_generating_or_rewarding_again(tmp_path):
    import trl

    calls = []  # of each run
    prompts = [f"{'poison' if row == 7 else 'a'} {WORDS[3 + row]}" for row in range(12)]

    def reward(completions, **others):
        calls[-1].append("reward")
        return [float(sum(map(ord, text)) % 7) for text in completions]

    def make_trainer(model, tokenizer, callback):
        calls.append([])
        generate = model.generate
        model.generate = lambda *args, **kwargs: calls[-1].append("generate") or generate(*args, **kwargs)
        sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
        settings = trl.GRPOConfig(str(tmp_path), max_steps=3, **sizes, **SETTINGS)
        data = dataset(prompt=prompts)
        return trl.GRPOTrainer(
            model, reward, settings, data, processing_class=tokenizer, callbacks=[callback]
        )

    callback = explain_without_a_trace(make_trainer)
    assert calls == 2 * [3 * ["generate", "reward"]]
    assert callback.origin.found == (dist.get_rank() == 1)
    if callback.origin.found:
        poisoned = (callback.batch["prompt_ids"][:, 0] == WORDS.index("poison")).nonzero().flatten().tolist()
        assert (callback.origin.op, callback.rows) == ("aten.sqrt", poisoned)
