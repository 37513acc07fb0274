//! The API over real sockets, in front of an endpoint that is held in memory.

mod access;
mod busy;
mod commands;
mod discovery;
mod events;
mod evidence;
mod http;
mod lab;
mod mcp;
mod messages;
mod server;
mod sessions;
mod shares;
mod stdio;
mod stops;
mod watch;
mod ws;
