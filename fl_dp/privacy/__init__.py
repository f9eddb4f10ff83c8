"""All that the privacy guarantee rests on, but for `federation/release.py`, which applies it.

To check the guarantee, read in this order.

What is promised:

1. guarantee.py: the form of a promise, with its unit, relation and adversary.
2. choices.py: the mechanisms. trust.py: the trust models, and which account each one earns.
3. combinations.py: the settings that no account covers, which are refused.
4. sensitivity.py: the clipping rule. noise.py, correlated.py and own_noise.py: the distributions.
5. plan.py: the `PrivacyPlan`, the one source of both the noise's scale and the loss that it costs.
6. spending.py: from a log of releases to the worst client's loss. accounting.py: from that to ε.
7. planning.py: from a config to a plan, with the noise that meets a target.
   membership.py: what a guarantee allows an attack.

That the values keep the promise:

8. mechanism.py: clip, sum, noise and round. Then `federation/release.py`, the one way out.
9. clipping.py and contributions.py: the bound holds, whatever the values and the rounding.
   products.py: their matrix products.
10. randomness.py: the secret bits of noise. drawing.py: it as a tensor. cohorts.py: who is asked.
11. shares.py: a share of the noise, as integers. secure_sum/: the server sees only their sum.
12. query.py: the other bounded vectors that a client may be asked for. query_costs.py: their noise.
13. ledger/: caps that a client keeps for itself, against a server that ignores the plan.
14. copying/: no state passes from one client or example to the next.

The callers have two duties. Under `dp_sgd`, training must give each example's own gradient, on a
Poisson sample. And the server must record in the `SpendingLog` every release and sum that it sees.

Throughout, C is the clipping bound, z the noise multiplier and m a number of replies. Nothing here
imports Flower or Hydra, and steps 1 to 7 need no torch, but to try a user's own noise. SciPy is
imported whole, which loads each of its parts on first use.
"""
