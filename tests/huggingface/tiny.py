"""Tiny pretrained models made on the spot, and rows for them."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

FILLERS = ["the", "film", "was", "a", "very", "plot", "and", "cast"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "dull", "хорошо", "好", *FILLERS]
POSITIONS = 48


def bert(folder, dropout=0.0):
    """An encoder with no head, whose tokenizer knows whole words."""
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=POSITIONS,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        initializer_range=0.2,
    )
    return _saved(transformers.BertModel, config, folder)


def gpt2(folder, dropout=0.0):
    """A decoder with a token for each byte, and neither a padding token nor one before each text."""
    _byte_tokenizer(folder, has_start=False)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": POSITIONS, "initializer_range": 0.2}
    config = transformers.GPT2Config(vocab_size=258, bos_token_id=256, eos_token_id=256, **sizes, **dropouts)
    return _saved(transformers.GPT2LMHeadModel, config, folder)


def llama(folder):
    """A start token, rotary buffers, tied weights in 16 bits and in two files, and layers to shard."""
    _byte_tokenizer(folder, has_start=True)
    config = transformers.LlamaConfig(
        vocab_size=258,
        bos_token_id=257,
        eos_token_id=256,
        hidden_size=96,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=POSITIONS,
        tie_word_embeddings=True,
        initializer_range=0.1,
    )
    return _saved(lambda each: transformers.LlamaForCausalLM(each).bfloat16(), config, folder)


def _byte_tokenizer(folder, has_start):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate([*alphabet, "</s>", "<s>"])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if has_start:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    special = {"eos_token": "</s>", "bos_token": "<s>" if has_start else "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def _saved(build, config, folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        build(config).save_pretrained(folder, max_shard_size="300KB")
    return str(folder)


def reviews(count, seed=0):
    """Texts of 1 to 12 words. One word decides the label and the stars."""
    rng = np.random.default_rng(seed)
    verdicts = rng.permutation(np.resize(["good", "bad", "dull"], count)).tolist()
    texts = [" ".join(rng.permutation([each, *rng.choice(FILLERS, rng.integers(12))])) for each in verdicts]
    stars = [{"good": 2.0, "dull": 0.0, "bad": -1.0}[each] for each in verdicts]
    return {"text": texts, "verdict": verdicts, "stars": stars}


def echoes(count, seed=0):
    """Prompts of mixed length. Those that end in a, b or c are completed by A, BB or CCC."""
    rng = np.random.default_rng(seed)
    prompts = ["".join(rng.choice(list("abc"), rng.integers(1, 9))) for _ in range(count)]
    completions = [each[-1].upper() * (1 + "abc".index(each[-1])) for each in prompts]
    return {"prompt": prompts, "completion": completions}
