"""A run that dies of memory with no leak: one document is far longer than the others.

    memguard run examples/long_batch.py          # dies, and memguard says why
    memguard run examples/long_batch.py 1000     # truncates to that many tokens, and finishes

It limits its own memory, as a small machine would, which works only on Linux.
"""

import resource
import sys

import psutil
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

ROOM = 500 * 2**20


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1000, 64)
        self.attention = nn.MultiheadAttention(64, num_heads=4, batch_first=True)
        self.head = nn.Linear(64, 2)

    def forward(self, tokens):
        x = self.embedding(tokens)
        x, _ = self.attention(x, x, x)
        return self.head(x.mean(1))


def main(max_length=None):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    lengths = [*torch.randint(20, 60, (150,)).tolist(), 2900, 40]
    documents = [torch.randint(1000, (length,))[:max_length] for length in lengths]
    loader = DataLoader(documents, 4, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    model = TextClassifier()
    optimizer = torch.optim.Adam(model.parameters())

    limit = psutil.Process().memory_info().data + ROOM
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    for tokens in loader:
        loss = nn.functional.cross_entropy(model(tokens), tokens[:, 0] % 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"trained on all {len(documents)} documents")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
