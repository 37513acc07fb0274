//! Generates the messages of every file in `protos/`. `fabric-link` generates the services.

use std::{env, fs, path::Path};

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=protos");
    let mut files = Vec::new();
    for entry in fs::read_dir("protos")? {
        files.push(entry?.path());
    }
    files.sort();
    let descriptors = protox::compile(files, ["protos"])?;
    let descriptors_path = Path::new(&env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(&descriptors_path, descriptors.encode_to_vec())?;
    // `fabric-link` reads it as DEP_FABRIC_PROTO_DESCRIPTORS.
    println!("cargo::metadata=descriptors={}", descriptors_path.display());
    prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .include_file("packages.rs")
        .compile_fds(descriptors)?;
    Ok(())
}
