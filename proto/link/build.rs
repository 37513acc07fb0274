//! Generates the gRPC clients and servers, over the messages of `fabric-proto`.

use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let descriptors = env::var("DEP_FABRIC_PROTO_DESCRIPTORS")?;
    println!("cargo::rerun-if-changed={descriptors}");
    tonic_prost_build::configure()
        .build_transport(false)
        .extern_path(".labfabric", "::fabric_proto::pb")
        .compile_fds(Message::decode(&fs::read(descriptors)?[..])?)?;
    Ok(())
}
