"""A mixture of experts: routing, the dispatch of tokens, the experts' MLPs, and the mesh."""
