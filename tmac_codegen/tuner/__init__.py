"""Searches a schedule's knobs: build, verify, time, and let XGBoost choose what to try next."""
