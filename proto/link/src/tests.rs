//! Real TLS, sockets and mDNS on loopback, between scripted benches and members.

mod admission;
mod calls;
mod discovery;
mod facility;
mod members;
mod relay;
mod scripted;
mod tails;
mod trust;
mod versions;
