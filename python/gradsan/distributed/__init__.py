"""How ranks share a model, and the collectives by which they reach one verdict."""
