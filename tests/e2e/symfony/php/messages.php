<?php

namespace App\Message;

use Symfony\Component\Messenger\Stamp\StampInterface;

final class Address
{
    public function __construct(public string $postalCode) {}
}

final class PlaceOrder
{
    public function __construct(
        public int $orderId,
        public string $customerNote,
        public string $totalPrice,
        public \DateTimeImmutable $placedAt,
        public \DateTimeImmutable $deliverOn,
        public Address $shippingAddress,
        public array $countsBySku,
        public array $giftOptions,
        public ?string $couponCode = null,
    ) {}
}

final class Ping {}

/** The first of its two handlers always succeeds. The second fails until the file `repaired` exists. */
final class Charge
{
    public function __construct(public int $orderId) {}
}

/** Python has no such class. */
final class TenantStamp implements StampInterface
{
    public function __construct(public string $tenant) {}
}
