"""The fused ops inside an ordinary PyTorch training loop, on random features."""

import torch

import hypermix_fast as hm
from hypermix_fast.ops import episode_loss

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
episodes, n_way, n_shot, dim = 8, 5, 5, 32

hypernetwork = torch.nn.Linear(dim, dim + 1).to(device)
optimizer = torch.optim.Adam(hypernetwork.parameters(), lr=0.01)
labels = torch.eye(n_way, device=device).repeat(episodes, n_shot, 1)  # [E, S, N]
query_labels = labels[:, :n_way]  # one query for each class

for _ in range(100):
    centres = torch.randn(episodes, n_way, dim, device=device)
    support = labels @ centres + 0.5 * torch.randn(episodes, n_way * n_shot, dim, device=device)
    queries = centres + 0.5 * torch.randn_like(centres)

    codes = hypernetwork(support)  # [E, S, D+1]
    loss = episode_loss(codes, labels, queries, query_labels).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

weights = hm.aggregate_codes(codes, labels)  # [E, N, D+1]
confidence, predictions = hm.score_queries(queries, weights)
accuracy = 100 * (predictions == query_labels.argmax(-1)).float().mean().item()
print(f"accuracy {accuracy:.1f}, mean top probability {confidence.mean():.2f}")
