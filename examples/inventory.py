"""A shop with three products, whose shelves limit what can be ordered.

jaxsaerl train saerl --env examples/inventory.py:Shop --frames 100k --out runs/shop
jaxsaerl evaluate runs/shop --env examples/inventory.py:Shop \\
    --controller examples/inventory.py:base_stock
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

DEMAND, MARGIN = np.array([1.0, 2.0, 3.0]), np.array([4.0, 3.0, 2.0])
SHELF, MOST_ORDERED, DAYS = 12, 8, 50
HOLDING_COST, ORDER_COST = 0.2, 1.5
# The best of all levels, product by product, over 2,000 episodes.
LEVELS = np.array([3, 4, 5])


class Shop(gymnasium.Env):
    """An order arrives at once, and has a fixed cost for each product. Unmet demand is lost."""

    observation_space = spaces.Box(0, SHELF, (3,))
    action_space = spaces.MultiDiscrete([MOST_ORDERED + 1] * 3)
    spec = gymnasium.envs.registration.EnvSpec("Shop", max_episode_steps=DAYS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._stock = np.zeros(3, np.float32)
        return self._stock, {}

    def action_masks(self) -> list[np.ndarray]:
        return [np.arange(MOST_ORDERED + 1) <= SHELF - stock for stock in self._stock]

    def step(self, order: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        if (self._stock + order > SHELF).any():
            raise ValueError(f"the order {order} does not fit beside {self._stock}")
        demand = self.np_random.poisson(DEMAND)
        sold = np.minimum(self._stock + order, demand)
        self._stock = np.float32(self._stock + order - sold)
        cost = HOLDING_COST * self._stock.sum() + ORDER_COST * np.count_nonzero(order)
        info = {"cost": cost, "lost_sales": (demand - sold).sum()}
        return self._stock, MARGIN @ sold - cost, False, False, info


def base_stock(stock: np.ndarray) -> np.ndarray:
    """Order each product up to its level, every day."""
    return np.maximum(LEVELS - stock, 0)
