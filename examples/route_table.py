"""Prints the table of back ends in docs/backends.md."""

import collections

import jax
import jax.numpy as jnp

import mxfp

DEVICES = ["NVIDIA H100", "NVIDIA B200", "NVIDIA L40S", "NVIDIA A100", "TPU7x", "TPU v6e", "cpu"]


def route_table() -> str:
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    recipes = collections.defaultdict(list)
    for recipe in mxfp.RECIPES:
        plans = (mxfp.explain(x, x, recipe=recipe, device=device) for device in DEVICES)
        routes = tuple(plan.backend + " (folds)" * plan.folds for plan in plans)
        recipes[routes].append(f"`{recipe}`")
    rows = [["recipe", *DEVICES], ["---"] * (1 + len(DEVICES))]
    rows += [[", ".join(names), *routes] for routes, names in recipes.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(route_table())
