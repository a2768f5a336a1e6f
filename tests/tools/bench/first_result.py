"""What a script does to get its first logits from transformers: first_result.py FOLDER ID..."""

import os
import sys

import torch
from machine import peak_memory
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.inference_mode():
    logits = model(torch.tensor([list(map(int, sys.argv[2:]))]), logits_to_keep=1).logits
print(peak_memory(os.getpid()), *logits.flatten()[:100].tolist(), flush=True)
os._exit(0)  # the interpreter's own ending is no part of the time
