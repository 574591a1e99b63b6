"""The meta-test. Exported models are evaluated without importing torch."""
