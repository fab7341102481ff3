"""What a key may consume. No I/O and no clock."""
