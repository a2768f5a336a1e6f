"""What an installed package must do from Python: trace_gpt2.py [ADDRESS]."""

import sys
from pathlib import Path

import layertap

PROMPT = "The Eiffel Tower is located in the city of"
PARIS = 0.06378  # its probability, in transformers

model = layertap.connect(sys.argv[1]) if sys.argv[1:] else layertap.serve("openai-community/gpt2")
with model:
    lens = model.lens(PROMPT)
    edited = model.lens(PROMPT, target=" Paris", edits={"layers.6.layer_output[1:5]": "0"})
assert lens.predictions[-1][-1] == " Paris", lens.predictions[-1]
assert abs(lens[-1, -1] - PARIS) < 1e-4, lens[-1, -1]
assert edited[-1, -1] < PARIS / 2, edited[-1, -1]
assert "layertap.libs" not in Path("/proc/self/maps").read_text(), "our gRPC is beside grpcio's"
lens.save("lens.svg")
print("traced with", layertap.__file__)
