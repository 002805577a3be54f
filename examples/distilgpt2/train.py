"""Fine-tune Hugging Face's distilbert/distilgpt2 under FSDP2, on the text of Python's own documentation.

    perdure run --nproc-per-node=2 train.py

Kill a rank, or run it again with another number of ranks: it goes on from where it was.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import perdure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--length", type=int, default=32)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor([token for text in topics.values() for token in tokenizer(text, verbose=False).input_ids])
passages = tokens.unfold(0, options.length, options.length)

job = perdure.init()
torch.manual_seed(job.rank)
model = AutoModelForCausalLM.from_pretrained(options.model).train()
for block in model.transformer.h:
    fully_shard(block)
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
job.track(model=model, optimizer=optimizer)

for batch in job.steps(perdure.Loader(passages, options.batch_size, shuffle=True), total=options.steps):
    batch = batch.to(job.device)
    optimizer.zero_grad()
    loss = model(batch, labels=batch).loss
    job.backward(loss)
    optimizer.step()
    job.log(loss=loss)

digest = hashlib.sha256()
for weight in model.state_dict().values():
    digest.update(weight.full_tensor().cpu().numpy())
if job.rank == 0:
    print(f"weights {digest.hexdigest()[:16]}")
