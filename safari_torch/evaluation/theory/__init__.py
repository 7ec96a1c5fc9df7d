"""The paper's theory, as things to measure."""
