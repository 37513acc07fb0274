//! The least that a command could cost on this machine: two syncs and two round trips.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::Instant;

use super::table::{ms, quantile};

const SAMPLES: usize = 500;
const BYTES: usize = 1024;

pub fn floor_ms(folder: &Path) -> io::Result<f64> {
    let (mut file, mut block) = (File::create(folder.join("floor"))?, [1; BYTES]);
    file.write_all(&vec![0; SAMPLES * BYTES])?;
    file.sync_all()?;
    let sync = median_ms(|sample| {
        file.write_all_at(&block, (sample * BYTES) as u64)?;
        file.sync_data()
    })?;

    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut near = TcpStream::connect(listener.local_addr()?)?;
    let (far, _) = listener.accept()?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    thread::spawn(move || io::copy(&mut &far, &mut &far));
    let round_trip = median_ms(|_| {
        near.write_all(&block)?;
        near.read_exact(&mut block)
    })?;
    Ok(2.0 * (sync + round_trip))
}

fn median_ms(mut act: impl FnMut(usize) -> io::Result<()>) -> io::Result<f64> {
    let time = |sample| {
        let began = Instant::now();
        act(sample).map(|()| ms(began.elapsed()))
    };
    let times = (0..SAMPLES).map(time).collect::<io::Result<Vec<_>>>()?;
    Ok(quantile(&times, 0.5))
}
