//! Checks a profile and prints the device that it describes. Given an address, it also reads
//! the instrument, and sends it nothing but queries.
//!
//!     cargo run -p fabric-drivers --example describe -- PROFILE [ADDRESS]

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use fabric_drivers::Profile;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match describe().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn describe() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments
        .next()
        .ok_or("usage: describe PROFILE [ADDRESS]")?;
    let profile = Profile::load(&name, Path::new(""))?;
    let mode = profile.physical_mode();
    let Some(address) = arguments.next() else {
        let description = profile.description(mode)?;
        println!("{}", serde_json::to_string_pretty(&description)?);
        return Ok(());
    };
    let driver = profile.driver(address.parse()?, mode)?;
    for resource in &driver.description().resources {
        let sample = driver.read(&resource.resource_id).await?;
        let state = serde_json::to_string(&sample.state)?;
        println!("{}: {state}", resource.resource_id);
    }
    for (id, state) in driver.interlocks().await {
        println!("{id}: {state:?}");
    }
    Ok(())
}
