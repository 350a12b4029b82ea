import math

import datasets
import peft
import task
import tokenizers
import torch
import transformers
import trl

words = ["<eos>", "rare", *"abcdefgh"]
vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "a"))
vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="<eos>")
texts = [" ".join(words[2 + (row + place) % 8] for place in range(6)) for row in range(8 * task.STEPS)]
texts[27] = "rare " + texts[27]

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **sizes))
if task.CORRUPT:
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, output: output + torch.where(inputs[0] == 1, math.nan, 0.0)[..., None]
    )
table = datasets.table.InMemoryTable.from_pydict({"text": texts})  # which `from_dict` may fail to hash
trainer = trl.SFTTrainer(
    model,
    trl.SFTConfig(task.FOLDER, use_cpu=True, bf16=False, num_train_epochs=1, learning_rate=0.01),
    train_dataset=datasets.Dataset(table, fingerprint="texts"),
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
)
trainer.train()
task.save(trainer.model.state_dict())
