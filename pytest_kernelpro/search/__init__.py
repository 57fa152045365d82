"""The tree search. It knows only proposers and an evaluator."""
