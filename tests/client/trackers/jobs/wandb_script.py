"""A typical script that logs to W&B. A test changes a few of its lines to log here."""

import numpy as np
import wandb

config = {"lr": 0.1, "epochs": 3, "model": {"width": 4}}
run = wandb.init(project="digits", name="baseline", config=config, tags=["linear"], notes="First")
random = np.random.default_rng(0)
inputs = random.random((8, 16))
targets = inputs.sum(axis=1)
weights = np.zeros(16)
for epoch in range(config["epochs"]):
    for x, y in zip(inputs, targets, strict=True):
        error = x @ weights - y
        weights -= config["lr"] * error * x
        run.log({"train/loss": error**2, "epoch": epoch})
    weights *= 0.99
    predictions = inputs @ weights
    picture = (inputs[0].reshape(4, 4) * 255).astype(np.uint8)
    rows = [[float(a), float(b)] for a, b in zip(predictions, targets, strict=True)]
    run.log({"val/loss": np.mean((predictions - targets) ** 2), "status": f"epoch {epoch} done"})
    run.log({"sample": wandb.Image(picture, caption=f"epoch {epoch}")})
    run.log({"predictions": wandb.Table(columns=["guess", "truth"], data=rows)})
print(f"final loss {error**2:.4f}")
run.finish()
