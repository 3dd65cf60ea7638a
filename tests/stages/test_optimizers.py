import pytest
import torch

from stages.optimizers import Adam, AdamW


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0), (torch.float64, 1e-14)])
@pytest.mark.parametrize(("ours", "theirs"), [(Adam, torch.optim.Adam), (AdamW, torch.optim.AdamW)])
def test_adam_follows_torchs_plain_update_and_in_float32_to_the_bit(ours, theirs, dtype, tolerance):
    def trained(build):
        weight = torch.nn.Parameter(torch.linspace(-1, 2, 35, dtype=dtype).view(5, 7))
        optimizer = build([weight])
        for _ in range(5):
            optimizer.zero_grad()
            (weight.T @ weight).sin().sum().backward()
            optimizer.step()
        return weight

    settings = {"lr": 0.01, "weight_decay": 0.1}
    expected = trained(lambda parameters: theirs(parameters, **settings))
    torch.testing.assert_close(trained(ours(**settings).build), expected, rtol=0, atol=tolerance)
