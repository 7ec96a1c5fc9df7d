"""The paper's online baselines, which learn by playing a simulator."""
