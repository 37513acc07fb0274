//! Asks for RFC 3161 time stamps, and verifies them.
