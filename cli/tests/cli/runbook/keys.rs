//! Rotations, and what they leave to a thief.
