"""A decoder-only transformer with no biases, whose output layer is its embedding."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, heads, width, dropout):
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.before_attention, self.before_mlp = (nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.before_attention(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p * self.training, is_causal=True)
        x = x + self.drop(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(F.gelu(self.up(self.before_mlp(x)))))


class GPT(nn.Module):
    def __init__(self, vocabulary, layers, heads, width, context, dropout):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(nn.Dropout(dropout), *(Block(heads, width, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # what adds to the residual stream starts smaller, the more of them there are
                nn.init.normal_(
                    weight, std=0.02 / (2 * layers) ** 0.5 if name.endswith(("mix.weight", "down.weight")) else 0.02
                )

    def forward(self, tokens):
        x = self.blocks(self.tokens(tokens) + self.places[: tokens.shape[1]])
        return F.linear(self.norm(x), self.tokens.weight)
