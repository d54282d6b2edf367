"""The search and the training loop as a careful PyTorch user writes them."""

from typing import Self

import numpy as np
import torch
from torch import nn

DEVICES = {"cpu": "cpu", "gpu": "cuda"}
DISTANCES_AT_ONCE = 2**30


class TorchKNN:
    """``cdist`` and ``topk``, on as many queries at a time as memory comfortably holds."""

    def __init__(self, n_neighbors: int, device: str, metric: str = "euclidean"):
        self.n_neighbors, self.device = n_neighbors, DEVICES[device]
        self.p = {"euclidean": 2, "manhattan": 1}[metric]

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        self.classes, codes = np.unique(y, return_inverse=True)
        self.X = torch.as_tensor(X, device=self.device)
        self.codes = torch.as_tensor(codes, device=self.device)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        batches = torch.as_tensor(X, device=self.device).split(DISTANCES_AT_ONCE // len(self.X))
        neighbors = [
            torch.cdist(batch, self.X, self.p).topk(self.n_neighbors, largest=False).indices
            for batch in batches
        ]
        votes = nn.functional.one_hot(self.codes[torch.cat(neighbors)]).sum(dim=1)
        return self.classes[votes.argmax(dim=1).cpu().numpy()]


class TorchNetwork:
    """An eager loop with fused Adam, the data on the device and no ``DataLoader``."""

    def __init__(self, n_hidden: int, batch_size: int, max_iter: int, device: str):
        self.n_hidden, self.batch_size, self.epochs = n_hidden, batch_size, max_iter
        self.device = DEVICES[device]

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        torch.manual_seed(0)
        self.classes, codes = np.unique(y, return_inverse=True)
        rows, labels = (torch.as_tensor(part, device=self.device) for part in (X, codes))
        self.network = nn.Sequential(
            nn.Linear(X.shape[1], self.n_hidden),
            nn.Tanh(),
            nn.Linear(self.n_hidden, len(self.classes)),
        ).to(self.device, rows.dtype)
        optimizer = torch.optim.Adam(self.network.parameters(), fused=True)
        for _ in range(self.epochs):
            for batch in torch.randperm(len(X), device=self.device).split(self.batch_size):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(self.network(rows[batch]), labels[batch])
                loss.backward()
                optimizer.step()
        self.loss = loss.item()  # waits for the device
        return self

    @torch.inference_mode()
    def predict(self, X: np.ndarray) -> np.ndarray:
        scores = self.network(torch.as_tensor(X, device=self.device))
        return self.classes[scores.argmax(dim=1).cpu().numpy()]
