"""The navigation policy, from instruction and viewpoint tokens to action logits. `policy.py` has its diagram."""
