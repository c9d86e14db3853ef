"""From a Step to its plans: what to recompute, what runs in place, and where each tensor lives.

`planner.plan_step` is the way in. Each graph call becomes a `Problem`, whose `Frontier` comes from
`search`. `candidates` joins the calls' frontiers, `chooser` picks one, and `layout` packs it.
"""
