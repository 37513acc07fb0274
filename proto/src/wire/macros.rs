//! The macros that implement [`Wire`](super::Wire).

/// Maps a struct to a message whose fields have the same names.
///
/// ```text
/// message!(Head => pb::Head { seq, digest });
/// message!((Permit, u64) => pb::LivePermit(permit, remaining_ms));
/// message!(Vec<Cut> => pb::Cuts[cuts]);
/// ```
///
/// The second form is for a tuple, and the third puts a whole value in a message's only field.
/// In the first, `; local a, b` lists fields that do not travel, and arrive as their defaults.
#[macro_export]
macro_rules! message {
    ($rust:ty => $($message:ident)::+ { $($field:ident),* $(,)? $(; local $($local:ident),+)? }) => {
        impl $crate::wire::Wire<$($message)::+> for $rust {
            fn to_wire(&self) -> $($message)::+ {
                $($message)::+ { $($field: $crate::wire::Field::to_field(&self.$field)),* }
            }

            fn from_wire(_wire: $($message)::+) -> Result<Self, $crate::wire::WireError> {
                Ok(Self {
                    $($field: $crate::wire::field(stringify!($field), _wire.$field)?,)*
                    $($($local: Default::default(),)+)?
                })
            }
        }
    };
    ($rust:ty => $($message:ident)::+ ( $($field:ident),+ )) => {
        impl $crate::wire::Wire<$($message)::+> for $rust {
            fn to_wire(&self) -> $($message)::+ {
                let ($($field,)+) = self;
                $($message)::+ { $($field: $crate::wire::Field::to_field($field)),+ }
            }

            fn from_wire(wire: $($message)::+) -> Result<Self, $crate::wire::WireError> {
                Ok(($($crate::wire::field(stringify!($field), wire.$field)?,)+))
            }
        }
    };
    ($rust:ty => $($message:ident)::+ [ $field:ident ]) => {
        impl $crate::wire::Wire<$($message)::+> for $rust {
            fn to_wire(&self) -> $($message)::+ {
                $($message)::+ { $field: $crate::wire::Field::to_field(self) }
            }

            fn from_wire(wire: $($message)::+) -> Result<Self, $crate::wire::WireError> {
                $crate::wire::field(stringify!($field), wire.$field)
            }
        }
    };
}

/// Maps an enum to a message that holds one `oneof kind`, whose cases have the variants' names.
///
/// ```text
/// oneof!(Request => pb::Request, pb::request::Kind {
///     List,                                 // any message; its fields are ignored
///     Watch(watch),                         // the value's own wire type
///     Read { device_id, resource } = pb::Read,
///     Move(from, to) = pb::Move,            // the names are those of the message's fields
/// });
/// ```
#[macro_export]
macro_rules! oneof {
    ($rust:ty => $message:path, $kind:path {
        $($variant:ident $(($($item:ident),+))? $({ $($field:ident),+ $(,)? })? $(= $case:path)?),+ $(,)?
    }) => {
        impl $crate::wire::Wire<$message> for $rust {
            fn to_wire(&self) -> $message {
                use $kind as Case;
                use $message as Message;
                let kind = match self {
                    $(Self::$variant $(($($item),+))? $({ $($field),+ })? => Case::$variant(
                        $crate::oneof!(@write [$($case)?] $($($item)+)? $($($field)+)?)
                    ),)+
                };
                Message { kind: Some(kind) }
            }

            fn from_wire(wire: $message) -> Result<Self, $crate::wire::WireError> {
                use $kind as Case;
                match wire.kind.ok_or_else($crate::wire::WireError::unknown_kind)? {
                    $(Case::$variant(_case) => {
                        $crate::oneof!(@read _case $variant [$($case)?] $($($item)+)? $($($field)+)?);
                        Ok(Self::$variant $(($($item),+))? $({ $($field),+ })?)
                    })+
                }
            }

            fn wire_name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => stringify!($variant),)+
                }
            }
        }
    };
    (@write []) => { Default::default() };
    (@write [] $value:ident) => { $crate::wire::Wire::to_wire($value) };
    (@write [$case:path] $($field:ident)+) => {{
        use $case as Fields;
        Fields { $($field: $crate::wire::Field::to_field($field)),+ }
    }};
    (@read $wire:ident $variant:ident []) => {};
    (@read $wire:ident $variant:ident [] $value:ident) => {
        let $value = $crate::wire::Wire::from_wire($wire)
            .map_err(|error| error.within(stringify!($variant)))?;
    };
    (@read $wire:ident $variant:ident [$case:path] $($field:ident)+) => {
        $(let $field = $crate::wire::field(stringify!($field), $wire.$field)
            .map_err(|error| error.within(stringify!($variant)))?;)+
    };
}

/// Maps an enum without data to a protobuf `enum`, whose zero is `UNSPECIFIED`.
#[macro_export]
macro_rules! enumeration {
    ($rust:ty => $wire:path { $($variant:ident),+ $(,)? }) => {
        impl $crate::wire::Wire<i32> for $rust {
            fn to_wire(&self) -> i32 {
                match self {
                    $(Self::$variant => <$wire>::$variant.into(),)+
                }
            }

            fn from_wire(number: i32) -> Result<Self, $crate::wire::WireError> {
                use $wire as Number;
                match Number::try_from(number) {
                    $(Ok(Number::$variant) => Ok(Self::$variant),)+
                    Ok(Number::Unspecified) | Err(_) => Err($crate::wire::WireError::unknown_kind()),
                }
            }
        }
    };
}

/// Lets types travel as `Json`. It is for documents that OpenMHS or a published schema defines.
///
/// A member refuses a log entry whose document loses or changes a member when it is read and written
/// again. So a later build may add members to a document that entries carry. It may not drop or
/// rename one, or begin to omit a default: that needs a new data format, which migrates the log.
#[macro_export]
macro_rules! documents {
    ($($rust:ty),+ $(,)?) => {$(
        impl $crate::wire::Wire<$crate::pb::Json> for $rust {
            fn to_wire(&self) -> $crate::pb::Json {
                $crate::pb::Json::of(self)
            }

            fn from_wire(json: $crate::pb::Json) -> Result<Self, $crate::wire::WireError> {
                json.parse()
            }
        }
    )+};
}
