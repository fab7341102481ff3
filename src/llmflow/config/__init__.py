"""HCL text to frozen settings, with diagnostics. It is handed a file reader."""
