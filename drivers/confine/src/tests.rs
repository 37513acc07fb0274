//! Each test starts the system's Python, confined, and has it try things that the test set up.

use std::collections::BTreeMap;
use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;
use std::process::Stdio;

use nix::libc;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::installation::Installations;
use crate::{Error, Files, Network, Sandbox};

const PYTHON: &str = "/usr/bin/python3";
/// Prints each of its arguments that the kernel refuses. Any other failure ends it.
const TRY_EACH: &str = "
import os, sys
from socket import *
for attempt in sys.argv[1:]:
    try:
        exec(attempt)
    except PermissionError:
        print(attempt)
";

async fn check(
    python: &Path,
    files: &Files,
    network: &Network,
    allowed: &[&str],
    refused: &[&str],
) {
    let mut command = Sandbox::command(python);
    command.args(["-c", TRY_EACH]).args(allowed).args(refused);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command.current_dir(files.list.first().map_or(Path::new("/"), |it| it.as_path()));
    let sandbox = Sandbox::new(files, network).unwrap();
    let confined = sandbox.spawn(&mut command).unwrap();
    assert_eq!(confined.not_enforced, [""; 0], "these need Linux 6.12");
    let ended = confined.process.wait_with_output().await.unwrap();
    assert!(ended.status.success(), "{ended:?}");
    let printed = String::from_utf8(ended.stdout).unwrap();
    assert_eq!(Vec::from_iter(printed.lines()), refused);
}

fn create(folder: &Path, name: &str, text: &str) {
    let file = folder.join(name);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}

#[tokio::test]
async fn what_is_hidden_stays_so_inside_a_folder_that_is_open() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    for name in [
        "open/lab/data/key",
        "open/lab/notes",
        "open/out/old",
        "open/own/manifest",
        "fixed",
        "other",
    ] {
        create(folder.path(), name, "text");
    }
    symlink(at("open/lab/data"), at("open/link")).unwrap();
    symlink(at("other"), at("open/way-out")).unwrap();
    let files = Files {
        list: vec![folder.path().into()],
        read: vec![at("fixed"), at("open/link/key"), at("absent")],
        write: vec![at("open")],
        hidden: vec![at("open/link"), at("open/lab/not-yet")],
        fixed: vec![at("open/own/manifest")],
    };
    let allowed = [
        "open('fixed').read()",
        "open('open/lab/notes', 'w').write('new')",
        "open('open/out/new', 'w').write('new')",
        "os.listdir('open/lab')",
        "open('open/own/manifest').read()",
        "open('/dev/null', 'w').write('')",
    ];
    let refused = [
        "open('other')",
        "open('open/way-out')",
        "open('fixed', 'a')",
        "os.truncate('fixed', 0)",
        "open('open/lab/data/key')",
        "open('open/link/key')",
        "os.remove('open/lab/data/key')",
        "os.rename('open/lab/data', 'open/out/data')",
        "open('open/lab/not-yet', 'w')",
        "open('open/own/manifest', 'a')",
        "os.replace('open/out/old', 'open/own/manifest')",
        "os.rename('open/own', 'open/out/own')",
    ];
    let network = Network::default();
    check(PYTHON.as_ref(), &files, &network, &allowed, &refused).await;
    // The rules bound one thread only.
    assert_eq!(fs::read(at("open/lab/data/key")).unwrap(), b"text");
}

#[tokio::test]
async fn it_has_only_the_sockets_that_it_was_given() {
    let folder = tempfile::tempdir().unwrap();
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [own, other] = (listeners.each_ref()).map(|it| it.local_addr().unwrap().port());
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let udp_port = udp.local_addr().unwrap().port();
    let _stream = UnixListener::bind(folder.path().join("stream")).unwrap();
    let _datagrams = UnixDatagram::bind(folder.path().join("datagrams")).unwrap();
    let files = Files {
        list: vec![folder.path().into()],
        ..Files::default()
    };

    let connect = format!("create_connection(('127.0.0.1', {own}))");
    let declarable: [&str; 5] = [
        &format!("create_connection(('127.0.0.1', {other}))"),
        &format!("socket(type=SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {udp_port}))"),
        "create_server(('127.0.0.1', 0))",
        "socket(AF_UNIX).connect('stream')",
        "socketpair(type=SOCK_DGRAM)[0].sendto(b'x', 'datagrams')",
    ];
    let never: [&str; 3] = [
        &format!("socket().sendto(b'x', MSG_FASTOPEN, ('127.0.0.1', {other}))"),
        "socket(proto=IPPROTO_SCTP)",
        "socket(AF_PACKET, SOCK_RAW)",
    ];
    let (python, mut network) = (Path::new(PYTHON), Network::default());
    check(python, &files, &network, &["socketpair()"], &[&connect]).await;

    network.ports.insert(own);
    let refused = [&declarable[..], &never].concat();
    check(python, &files, &network, &[&connect], &refused).await;

    let network = Network {
        any_port: true,
        listen: true,
        udp: true,
        unix: true,
        ..network
    };
    check(python, &files, &network, &declarable, &never).await;
}

#[tokio::test]
async fn it_cannot_look_into_or_signal_the_process_that_started_it() {
    let allowed = [
        "open('/proc/self/environ').read()",
        "os.kill(os.getpid(), 0)",
    ];
    let refused = [
        "open(f'/proc/{os.getppid()}/environ').read()",
        "open(f'/proc/{os.getppid()}/mem')",
        "os.readlink(f'/proc/{os.getppid()}/fd/0')",
        "os.kill(os.getppid(), 0)",
        "import resource; resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)",
    ];
    let (files, network) = (Files::default(), Network::default());
    check(PYTHON.as_ref(), &files, &network, &allowed, &refused).await;
}

#[tokio::test]
async fn a_virtual_environment_runs_with_its_editable_installs_and_no_more() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let mut venv = std::process::Command::new(PYTHON);
    venv.args(["-m", "venv", "--without-pip"])
        .arg(at("project"));
    assert!(venv.status().unwrap().success());
    let version = fs::read_dir(at("project/lib")).unwrap().next().unwrap();
    let site = version.unwrap().path().join("site-packages");
    for name in [
        "src/by_path.py",
        "flat/by_finder.py",
        "flat/notes",
        "project/notes",
    ] {
        create(folder.path(), name, "");
    }
    create(&site, "installed.py", "");
    create(&site, "one.pth", &format!("{}\n", at("src").display()));
    let mapping = format!("MAPPING = {{'by_finder': {:?}}}", at("flat/by_finder"));
    create(&site, "__editable___two_finder.py", &mapping);

    let python = at("project/bin/python");
    let found = Installations::of(&python, folder.path(), &[]);
    let files = Files {
        list: vec![folder.path().into()],
        read: found.code.into_iter().chain(found.projects).collect(),
        ..Files::default()
    };
    let allowed = ["import installed, by_path", "open('flat/by_finder.py')"];
    let refused = ["open('flat/notes')", "open('project/notes')"];
    check(&python, &files, &Network::default(), &allowed, &refused).await;
}

/// A filter on the test's own thread stands in for such a kernel.
#[tokio::test]
async fn on_a_kernel_without_landlock_nothing_is_started() {
    let absent = BTreeMap::from([(libc::SYS_landlock_create_ruleset, Vec::new())]);
    let refusal = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(absent, SeccompAction::Allow, refusal, architecture);
    let filter: BpfProgram = filter.unwrap().try_into().unwrap();
    let spawned = tokio::task::spawn_blocking(move || {
        seccompiler::apply_filter(&filter).unwrap();
        let mut command = Sandbox::command(PYTHON);
        command.stdin(Stdio::piped());
        Sandbox::new(&Files::default(), &Network::default())?.spawn(&mut command)
    });
    let spawned = spawned.await.unwrap();
    assert!(matches!(spawned, Err(Error::Unsupported(why)) if why.contains("no Landlock")));
}
