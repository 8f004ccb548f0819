"""The action on SGLang's router and on smg."""
