"""Code that cannot be traced: which function to call out to, redirecting it, and its recorded results."""
