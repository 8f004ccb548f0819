"""What is known of SGLang from outside."""
