"""The fused ops inside an ordinary PyTorch training loop, on random features."""

import torch

import hypermix_fast as hm

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
episodes, n_way, n_shot, dim = 8, 5, 5, 32

hypernetwork = torch.nn.Linear(dim, dim + 1).to(device)
optimizer = torch.optim.Adam(hypernetwork.parameters(), lr=0.01)
labels = torch.eye(n_way, device=device).repeat(episodes, n_shot, 1)  # [E, S, N]
targets = torch.arange(n_way, device=device).expand(episodes, n_way)  # one query a class

for _ in range(100):
    centres = torch.randn(episodes, n_way, dim, device=device)
    support = labels @ centres + 0.5 * torch.randn(episodes, n_way * n_shot, dim, device=device)
    queries = centres + 0.5 * torch.randn_like(centres)

    weights = hm.aggregate_codes(hypernetwork(support), labels)  # [E, N, D+1]
    logits = queries @ weights[..., :-1].mT + weights[:, None, :, -1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

confidence, predictions = hm.score_queries(queries, weights)
accuracy = 100 * (predictions == targets).float().mean().item()
print(f"accuracy {accuracy:.1f}, mean top probability {confidence.mean():.2f}")
