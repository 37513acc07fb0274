//! The seccomp filter: the calls that would lead around Landlock fail with `EACCES`.

use std::collections::BTreeMap;

use nix::libc;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen};
use seccompiler::{SeccompCondition, SeccompFilter, SeccompRule};

use crate::Network;

/// The rest of a socket's type is flags.
const TYPE_MASK: i32 = 0xf;
/// On x86-64, each call has a second number with this bit set.
const X32: i64 = 0x4000_0000;
/// There, `sendmsg` and `sendmmsg` have numbers of their own.
const X32_ONLY: [i64; 2] = [518, 538];

/// An argument's index, and what it is compared with.
type Test = (u8, SeccompCmpOp, i32);
/// A call is refused if it passes all the tests of any one case. With no case, it always is.
type Cases = Vec<Vec<Test>>;

pub fn filter(network: &Network) -> Result<BpfProgram, BackendError> {
    let mut rules = BTreeMap::new();
    for (call, cases) in refused(network) {
        let cases = cases.into_iter().map(rule).collect::<Result<Vec<_>, _>>()?;
        if cfg!(target_arch = "x86_64") {
            rules.insert(call | X32, Vec::new());
            rules.extend(X32_ONLY.map(|call| (call | X32, Vec::new())));
        }
        rules.insert(call, cases);
    }
    let refusal = SeccompAction::Errno(libc::EACCES.cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture)?.try_into()
}

fn rule(tests: Vec<Test>) -> Result<SeccompRule, BackendError> {
    let condition = |(argument, operator, value): Test| {
        let value = value.cast_unsigned().into();
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value)
    };
    SeccompRule::new(tests.into_iter().map(condition).collect::<Result<_, _>>()?)
}

#[allow(clippy::useless_conversion, reason = "a call's number is a C long")]
fn refused(network: &Network) -> Vec<(i64, Cases)> {
    // TCP Fast Open connects without Landlock's check.
    let fast_open = |flags| {
        vec![vec![(
            flags,
            masked(libc::MSG_FASTOPEN),
            libc::MSG_FASTOPEN,
        )]]
    };
    let mut refused = vec![
        (libc::SYS_socket, sockets(network)),
        (libc::SYS_sendto, fast_open(3)),
        (libc::SYS_sendmsg, fast_open(2)),
        (libc::SYS_sendmmsg, fast_open(3)),
        // A ring opens sockets with no system call.
        (libc::SYS_io_uring_setup, Vec::new()),
        // The user's keyrings.
        (libc::SYS_add_key, Vec::new()),
        (libc::SYS_keyctl, Vec::new()),
        (libc::SYS_request_key, Vec::new()),
        // Another process's limits.
        (libc::SYS_prlimit64, vec![vec![(0, Ne, 0)]]),
    ];
    if !network.listen {
        refused.push((libc::SYS_listen, Vec::new()));
    }
    if !network.unix {
        // An event loop needs a pair of streams. A pair of datagram sockets can send to anyone.
        let kinds = [libc::SOCK_DGRAM, libc::SOCK_RAW];
        let cases = kinds.map(|kind| vec![is_of_type(kind)]);
        refused.push((libc::SYS_socketpair, cases.into()));
    }
    let numbered = refused.into_iter().map(|(call, it)| (call.into(), it));
    numbered.collect()
}

/// For `socket(family, type, protocol)`.
fn sockets(network: &Network) -> Cases {
    let families = [
        (libc::AF_INET, true),
        (libc::AF_INET6, true),
        (libc::AF_NETLINK, true),
        (libc::AF_UNIX, network.unix),
        (libc::AF_CAN, network.can),
        (libc::AF_BLUETOOTH, network.bluetooth),
    ];
    let allowed = families.into_iter().filter(|(_, is_allowed)| *is_allowed);
    let mut cases = vec![
        allowed.map(|(family, _)| (0, Ne, family)).collect(),
        // Netlink is for listing network interfaces and USB devices.
        vec![
            (0, Eq, libc::AF_NETLINK),
            (2, Ne, libc::NETLINK_ROUTE),
            (2, Ne, libc::NETLINK_KOBJECT_UEVENT),
        ],
    ];
    for family in [libc::AF_INET, libc::AF_INET6] {
        for kind in 0..=TYPE_MASK {
            let allowed_protocol = match kind {
                libc::SOCK_STREAM if network.has_tcp() => Some(libc::IPPROTO_TCP),
                libc::SOCK_DGRAM if network.udp => Some(libc::IPPROTO_UDP),
                _ => None,
            };
            let mut case = vec![(0, Eq, family), is_of_type(kind)];
            // Landlock's ports hold for TCP alone, and not for SCTP or Multipath TCP.
            if let Some(protocol) = allowed_protocol {
                case.extend([(2, Ne, 0), (2, Ne, protocol)]);
            }
            cases.push(case);
        }
    }
    cases
}

fn is_of_type(kind: i32) -> Test {
    (1, masked(TYPE_MASK), kind)
}

fn masked(bits: i32) -> SeccompCmpOp {
    MaskedEq(bits.cast_unsigned().into())
}
