"""Every private name, frame, heap search and patch of torch and the trainers, each with its reason.

A new release of one of them can break gradsan only here.
"""
