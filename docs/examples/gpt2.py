"""One forward pass of GPT-2, for `opbench capture`: 8 sequences of 1,024 tokens on a GPU, or 64 tokens on a CPU.

With a model's name or folder as its argument it loads those weights; else they are random, and the shapes the same.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

on_gpu = torch.cuda.is_available()
device, dtype, shape = ("cuda", torch.bfloat16, (8, 1024)) if on_gpu else ("cpu", torch.float32, (1, 64))

with torch.device(device):
    model = GPT2LMHeadModel.from_pretrained(sys.argv[1]) if sys.argv[1:] else GPT2LMHeadModel(GPT2Config())
with torch.no_grad():
    model.to(dtype).eval()(torch.randint(model.config.vocab_size, shape, device=device))
