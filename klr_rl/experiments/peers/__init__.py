"""Stable-Baselines3's SAC, PPO and DQN, which studies compare our agents with."""

from klr_rl.experiments.peers.peer import Peer, build_peer

__all__ = ["Peer", "build_peer"]
