"""What is saved and acts: the pessimistic head, selectors, and the stored format."""
