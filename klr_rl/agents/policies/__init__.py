"""Action distributions, the reference policy, and the policy that `predict` uses."""
